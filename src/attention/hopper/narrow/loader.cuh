// The warpgroup that fills the ring, and whose first warp finds the items.
#pragma once

#include <cstdint>

#include "attention/hopper/key_feed.cuh"
#include "attention/hopper/narrow/storage.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared>
class Loader {
  using Launch = typename Shared::Launch;

 public:
  __device__ Loader(Shared& storage, const Launch& params, const KeyRuns& runs)
      : storage_(storage), params_(params), runs_(runs) {}

  __device__ void run() {
    storage_.for_jobs([&](typename Shared::Job& job, unsigned index) {
      ptx::wait_for_earlier_kernels();
      load(job.item);
      if (rows_.first() != 0) return;
      typename Shared::Job& next = storage_.jobs[(index + 1) % 2];
      if (index > 0) next.done.wait((index - 1) / 2 % 2);
      storage_.schedule.next(params_, next.item);
      Shared::arrive(next.found);
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

 private:
  __device__ void load(const gpu::WorkItem& item) {
    KeyFeed<Launch> feed(params_, runs_, item, rows_, item.first_key);
    Shared::for_tiles(item, cursor_, [&](int position) {
      const KeyRows source = feed.take(position);
      typename Shared::Stage& stage = storage_.stages[cursor_.stage];
      auto& keys = storage_.tiles[cursor_.stage].keys;
      stage.summed.wait(cursor_.parity ^ 1);
      if constexpr (Shared::kIsFp8) {
        start_loading_fp8(keys.panels[0], stage, source.looked_up);
      } else {
        source.start_loading<kLatentPanels>(
            keys, rows_, 0, true, runs_, [&] { return gpu::is_read_once<Shared::kTileQueries>(params_, item); },
            stage.landed, stage.seen);
      }
      __syncwarp();
    });
  }

  // Tokens do not start where L2's sectors do. So that few are asked for twice, the whole warp copies the first 32
  // chunks of a token, and then the other chunks of several. The last eight go to the plain panel.
  __device__ void start_loading_fp8(std::uint8_t* panels, typename Shared::Stage& stage,
                                    const std::uint16_t* looked_up) const {
    constexpr int kFp8Chunks = Shared::kFp8Segments * kPanelValues / 16;
    constexpr int kChunks = (Shared::kIsV4 ? V4Token::kValueBytes : V32Token::kBytes) / 16;
    constexpr int kTailChunks = kChunks - Warp::kThreads;
    constexpr int kTails = Warp::kThreads / kTailChunks;
    const unsigned seen = __ballot_sync(Warp::kAll, looked_up != nullptr);

    // The lane copies this chunk of keys `first_key`, and `step` further on until the last.
    const auto copy = [&](int chunk, int first_key, int step) {
      const int place = chunk < kFp8Chunks ? chunk : chunk - kChunks + 8 * (kPlainPanel + 1);
      const bool is_scales = !Shared::kIsV4 && chunk == kFp8Chunks;
      int row_bytes = is_scales ? sizeof(stage.scales[0]) : 128;
      int swizzle = is_scales ? 0 : 7 * 16;
      if (step > 1) asm("" : "+r"(row_bytes), "+r"(swizzle));  // or the compiler works out both cases for every key
      std::uint8_t* rows = (is_scales ? stage.scales[0] : panels + place / 8 * Tile::kPanelBytes) +
                           (rows_.first() + first_key) * row_bytes;
#pragma unroll
      for (int i = 0; i < WarpRows::kCount; i += step) {
        const auto* token = reinterpret_cast<const uint4*>(gpu::pointer_from_lane(looked_up, first_key + i));
        if (first_key >= lesser(step, WarpRows::kCount - i)) continue;
        ptx::copy_async_or_zero(rows + i * row_bytes + ((16 * place ^ 16 * (first_key + i)) & swizzle), token + chunk,
                                (seen >> first_key & 1U << i) != 0);
      }
    };
    copy(Warp::lane(), 0, 1);
    copy(Warp::kThreads + Warp::lane() % kTailChunks, Warp::lane() / kTailChunks, kTails);
    if (Shared::kIsV4 && WarpRows::looks_up_rest())
      ptx::copy_async_or_zero<V4Token::kScaleBytes>(stage.scales[rows_.looked_up()], looked_up, looked_up != nullptr);
    stage.landed.arrive_after_copies();
    if (!ptx::elect_one()) return;
    stage.seen.of_warp[rows_.first() / WarpRows::kCount] = static_cast<std::uint16_t>(seen);
    stage.landed.arrive();
  }

  Shared& storage_;
  const Launch& params_;
  const KeyRuns& runs_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
};

}  // namespace kvsieve::hopper::narrow
