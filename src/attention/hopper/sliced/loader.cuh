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
  __device__ Loader(Shared& storage, const SparseLaunch& params, int warp, int knob)
      : storage_(storage), params_(params), half_(warp % 2), cursor_{warp / 2}, knob_(knob) {}

  __device__ void run() {
    int tile = cursor_.stage;
    const unsigned first_traits = traits_of(params_.lists[0]);
    const unsigned extra_traits = traits_of(params_.lists[1]);
    for_items<kHeads>(params_, [&](const gpu::WorkItem& item, int index) {
      if ((knob_ & 2) == 0) warm_slots(item.request.first_row);
      const ItemTiles tiles(params_, item);
      auto next = tiles.place(params_, tile, key());
#pragma unroll 1
      for (; tile < tiles.size(); tile += 2, cursor_.advance(2)) {
        const bool is_extra = __any_sync(Warp::kAll, next.is_extra());
        const auto* const part = reinterpret_cast<const std::uint8_t*>(next.part(params_, looks_up_scales()));
        next = tiles.place(params_, tile + 2, key());
        const unsigned traits = is_extra ? extra_traits : first_traits;
        (traits & kFp4) != 0 ? start_loading<Fp4Record>(part, (traits & kApart) != 0, item)
                             : start_loading<Fp8Record>(part, (traits & kApart) != 0, item);
      }
      tile -= tiles.size();
      if (index + gridDim.x < params_.num_items) prefetch_queries(item_at<kHeads>(params_, index + gridDim.x));
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

 private:
  static constexpr unsigned kFp4 = 1;
  static constexpr unsigned kApart = 2;  // a token's scales do not follow its codes

  __device__ static unsigned traits_of(const SlotList& list) {
    return TokenFormats::get(list.cache.format, []<class Format>(Format) {
      return (gpu::Fp4Token<Format> ? kFp4 : 0) | (Format::kRestIsApart ? kApart : 0);
    });
  }

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }

  // The first 16 lanes each look up a key's codes, and the others its scales.
  __device__ int key() const { return half_ * kCount + Warp::lane() % kCount; }
  __device__ static bool looks_up_scales() { return Warp::lane() >= kCount; }

  __device__ void warm_slots(int row) const {
    for (const SlotList& list : params_.lists) gpu::warm_slots(list, row, thread());
    __syncwarp();
  }

  __device__ void prefetch_queries(const gpu::WorkItem& item) const {
#pragma unroll
    for (int line = thread(); line < kHeads * kLatentPanels; line += kWarpgroupThreads) {
      const std::uint16_t* const query = query_vector(params_, params_.queries.latent, item, line / kLatentPanels);
      if (query != nullptr) ptx::prefetch_to_l2(query + line % kLatentPanels * kPanelValues);
    }
    __syncwarp();
  }

  template <class Record>
  __device__ void start_loading(const std::uint8_t* part, bool is_apart, const gpu::WorkItem& item) const {
    constexpr int kChunks = Record::kCodeBytes / 16;
    Stage& stage = storage_.stages[cursor_.stage];
    const unsigned seen = __ballot_sync(Warp::kAll, part != nullptr);
    const bool in_bulk = seen == Warp::kAll && (knob_ & 1) == 0;
    const bool is_whole = in_bulk && (knob_ & 4) == 0 && !is_apart;
    const int bulk_bytes = is_whole ? Record::kBytes : Record::kCodeBytes;
    std::uint8_t* const record = stage.records + key() * Record::kBytes;
    stage.read.wait(cursor_.parity ^ 1);
    if (!in_bulk) {
#pragma unroll 8
      for (int first = 0; first < kCount; first += Warp::kThreads / kChunks) {
        const int own = first + Warp::lane() / kChunks;
        const int byte = Warp::lane() % kChunks * 16;
        const std::uint8_t* const codes = gpu::pointer_from_lane(part, own);
        ptx::copy_async_or_zero(stage.records + (half_ * kCount + own) * Record::kBytes + byte, codes + byte,
                                (seen >> own & 1U) != 0);
      }
    }
    if (looks_up_scales() && !is_whole) {
#pragma unroll
      for (int byte = 0; byte < Record::kScaleBytes; byte += 16)
        ptx::copy_async_or_zero(record + Record::kCodeBytes + byte, part + byte, part != nullptr);
    }
    stage.landed.arrive_after_copies();
    if (ptx::elect_one()) {
      reinterpret_cast<std::uint16_t*>(&stage.seen)[half_] = static_cast<std::uint16_t>(seen);
      stage.landed.arrive_expecting(in_bulk ? kCount * bulk_bytes : 0);
    }
    if (in_bulk && !looks_up_scales()) {
      ptx::bulk_copy(record, part, bulk_bytes, stage.landed,
                     gpu::is_read_once<kHeads>(params_, item) ? ptx::evict_first_policy() : ptx::evict_normal_policy());
    }
    __syncwarp();
  }

  Shared& storage_;
  const SparseLaunch& params_;
  int half_;  // of a tile's keys
  typename Shared::Cursor cursor_;
  int knob_;
};

}  // namespace kvsieve::hopper::sliced
