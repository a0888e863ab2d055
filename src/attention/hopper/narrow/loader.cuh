// The warpgroup that fills the ring, and whose first warp finds the items.
#pragma once

#include <cstdint>

#include "attention/hopper/key_feed.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared>
class Loader {
  using Launch = typename Shared::Launch;
  using Format = typename Shared::Format;

 public:
  __device__ Loader(Shared& storage, const Launch& params, const KeyRuns& runs)
      : storage_(storage), params_(params), runs_(runs) {}

  __device__ void run() {
    storage_.for_jobs([&](typename Shared::Job& job, unsigned index) {
      gpu::wait_for_earlier_kernels();
      load(job.item);
      if (rows_.first() != 0) return;
      typename Shared::Job& next = storage_.jobs[(index + 1) % 2];
      if (index > 0) next.done.wait((index - 1) / 2 % 2);
      storage_.schedule.next(params_, next.item);
      next.found.arrive();
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

 private:
  __device__ void load(const gpu::WorkItem& item) {
    KeyFeed<Launch> feed(params_, runs_, item, rows_, item.first_key);
    const auto is_read_once = [&] { return gpu::is_read_once<Shared::kTileQueries>(params_, item); };
    Shared::for_tiles(item, cursor_, [&](int position) {
      const KeyRows source = feed.take(position);
      typename Shared::Stage& stage = storage_.stages[cursor_.stage];
      auto& keys = storage_.tiles[cursor_.stage].keys;
      stage.summed.wait(cursor_.parity ^ 1);
      if constexpr (Shared::kIsFp8) {
        start_loading_fp8(keys, stage, source.looked_up, is_read_once());
      } else {
        source.start_loading<kLatentPanels>(keys, rows_, 0, true, runs_, is_read_once, stage.landed, stage.seen);
      }
      __syncwarp();
    });
  }

  // The copy engine is the faster way from memory, and the slower one from L2.
  template <class Keys>
  __device__ void start_loading_fp8(Keys& keys, typename Shared::Stage& stage, const std::uint16_t* looked_up,
                                    bool is_read_once) const {
    constexpr int kBytes = Format::kAdjacentBytes;
    const unsigned seen = __ballot_sync(Warp::kAll, looked_up != nullptr);
    const bool in_bulk = is_read_once && seen == Warp::kAll;
    std::uint8_t* own_row = keys.rows[rows_.looked_up()];
    if (!in_bulk) copy_chunks<kBytes / 16>(keys, looked_up);
    if (Format::kRestIsApart && WarpRows::looks_up_rest())
      ptx::copy_async_or_zero<lesser(Format::kRestBytes, 16)>(own_row + Keys::kValueBytes, looked_up,
                                                              looked_up != nullptr);
    stage.landed.arrive_after_copies();
    if (ptx::elect_one()) {
      stage.seen.set(rows_, seen);
      stage.landed.arrive_expecting(in_bulk ? WarpRows::kCount * kBytes : 0);
    }
    if (in_bulk && !WarpRows::looks_up_rest())
      ptx::bulk_copy(own_row, looked_up, kBytes, stage.landed, ptx::evict_first_policy());
  }

  // The whole warp copies the first 32 chunks of a token, and then the other chunks of several.
  template <int kChunks, class Keys>
  __device__ void copy_chunks(Keys& keys, const std::uint16_t* looked_up) const {
    constexpr int kTailChunks = kChunks - Warp::kThreads;

    // The lane copies this chunk of key `first_key`, and of those `step` further on.
    const auto copy = [&](int chunk, int first_key, int step) {
      std::uint8_t* target = keys.rows[rows_.first() + first_key] + 16 * chunk;
#pragma unroll
      for (int i = 0; i < WarpRows::kCount; i += step) {
        const auto* token = reinterpret_cast<const uint4*>(gpu::pointer_from_lane(looked_up, first_key + i));
        if (first_key < lesser(step, WarpRows::kCount - i))
          ptx::copy_async_or_zero(target + i * Keys::kRowBytes, token + chunk, token != nullptr);
      }
    };
    copy(Warp::lane(), 0, 1);
    copy(Warp::kThreads + Warp::lane() % kTailChunks, Warp::lane() / kTailChunks, Warp::kThreads / kTailChunks);
  }

  Shared& storage_;
  const Launch& params_;
  const KeyRuns& runs_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
};

}  // namespace kvsieve::hopper::narrow
