// The warpgroup that fills the ring. Its two pairs of warps take the tiles in turn.
#pragma once

#include <cstdint>

#include "attention/gpu/widening.cuh"
#include "attention/hopper/sliced/items.cuh"

namespace kvsieve::hopper::sliced {

template <class Shared>
class Loader {
  static constexpr int kHeads = Shared::kTileQueries;
  static constexpr int kCount = Stage::kWarpKeys;

 public:
  __device__ Loader(Shared& storage, const SparseLaunch& params, int warp)
      : storage_(storage), params_(params), half_(warp % 2), cursor_{warp / 2} {}

  __device__ void run() {
    int tile = cursor_.stage;
    for_items<kHeads>(params_, [&](const gpu::WorkItem& item, int index) {
      if (params_.lists[0].counts.data != nullptr || params_.lists[1].counts.data != nullptr) {
        for (const SlotList& list : params_.lists) gpu::warm_slots(list, item.request.first_row, thread());
        __syncwarp();
      }
      const ItemTiles tiles(params_, item);
      auto next = tiles.place(params_, tile, key());
#pragma unroll 1
      for (; tile < tiles.size(); tile += 2, cursor_.advance(2)) {
        const auto* const part = reinterpret_cast<const std::uint8_t*>(next.part(params_, looks_up_scales()));
        next = tiles.place(params_, tile + 2, key());
        gpu::holds_fp4(params_, tile >= tiles.size(false)) ? start_loading<Fp4Record>(part)
                                                           : start_loading<Fp8Record>(part);
      }
      tile -= tiles.size();
      if (index + gridDim.x < params_.num_items) prefetch_queries(item_at<kHeads>(params_, index + gridDim.x));
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }

  // The first 16 lanes each look up a key's codes, and the others its scales.
  __device__ int key() const { return half_ * kCount + Warp::lane() % kCount; }
  __device__ static bool looks_up_scales() { return Warp::lane() >= kCount; }

  __device__ void prefetch_queries(const gpu::WorkItem& item) const {
#pragma unroll
    for (int line = thread(); line < kHeads * kLatentPanels; line += kWarpgroupThreads) {
      const std::uint16_t* const query = query_vector(params_, params_.queries.latent, item, line / kLatentPanels);
      if (query != nullptr) ptx::prefetch_to_l2(query + line % kLatentPanels * kPanelValues);
    }
    __syncwarp();
  }

  // `part` is what the lane has looked up.
  template <class Record>
  __device__ void start_loading(const std::uint8_t* part) const {
    constexpr int kChunks = Record::kCodeBytes / 16;
    Stage& stage = storage_.stages[cursor_.stage];
    const unsigned seen = __ballot_sync(Warp::kAll, part != nullptr);
    stage.read.wait(cursor_.parity ^ 1);
#pragma unroll 8
    for (int first = 0; first < kCount; first += Warp::kThreads / kChunks) {
      const int own = first + Warp::lane() / kChunks;
      const int byte = Warp::lane() % kChunks * 16;
      ptx::copy_async_or_zero(stage.records + (half_ * kCount + own) * Record::kBytes + byte,
                              gpu::pointer_from_lane(part, own) + byte, (seen >> own & 1U) != 0);
    }
    if (looks_up_scales()) {
#pragma unroll
      for (int byte = 0; byte < Record::kScaleBytes; byte += 16) {
        ptx::copy_async_or_zero(stage.records + key() * Record::kBytes + Record::kCodeBytes + byte, part + byte,
                                part != nullptr);
      }
    }
    stage.landed.arrive_after_copies();
    if (ptx::elect_one()) {
      reinterpret_cast<std::uint16_t*>(&stage.seen)[half_] = static_cast<std::uint16_t>(seen);
      stage.landed.arrive();
    }
    __syncwarp();
  }

  Shared& storage_;
  const SparseLaunch& params_;
  int half_;  // of a tile's keys
  typename Shared::Cursor cursor_;
};

}  // namespace kvsieve::hopper::sliced
