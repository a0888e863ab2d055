// Four warps fill the ring, each with four keys of every stage. A warp looks up its keys of eight stages at once, and
// those of the next eight meanwhile. An unseen key is all zeros.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/gpu/widening.cuh"
#include "attention/portable/storage.cuh"

namespace kvsieve::portable {

template <class Format, class Launch>
class KeyLoader {
  using Keys = Tile<Format>;

 public:
  __device__ KeyLoader(const Launch& params, const gpu::WorkItem& item, int warp)
      : params_(params),
        item_(item),
        warp_(warp),
        position_(item.first_key + Warp::lane() / kKeys * kStageKeys + warp * kKeys + Warp::lane() % kKeys),
        next_(params, item, position_) {}

  // `position` is that of the stage's first key.
  __device__ void start_next(Keys& tile, Stage& stage, int position) {
    if (first_lane_ == 0) look_up();
    if constexpr (gpu::kWidens<Format>) {
      const int lane = first_lane_ + gpu::TokenPart::token();
      own_part(tile, position)
          .start_loading(gpu::pointer_from_lane(values_, lane), gpu::pointer_from_lane(rest_, lane));
    } else {
      copy<Keys::kValueBytes>(tile, 0, values_);
      copy<Keys::kRestBytes>(tile, Keys::kValueBytes, rest_);
    }
    stage.landed.arrive_after_copies();
    if (Warp::lane() == 0) {
      stage.seen[warp_] = static_cast<std::uint8_t>(seen_ >> first_lane_ & ((1U << kKeys) - 1));
      if (!gpu::kWidens<Format>) stage.landed.arrive();
    }
    __syncwarp();
    first_lane_ = (first_lane_ + kKeys) & (Warp::kThreads - 1);
  }

  // Finishes a stage of widened tokens, once this thread's copies have landed.
  __device__ void widen(Keys& tile, Stage& stage, int position) const {
    own_part(tile, position).widen();
    __syncwarp();  // the values are written
    if (Warp::lane() == 0) stage.landed.arrive();
    __syncwarp();
  }

 private:
  static constexpr int kKeys = kStageKeys / kSquadWarps;
  static_assert(kKeys == gpu::TokenPart::kWarpTokens);

  __device__ gpu::TokenPart own_part(Keys& tile, int position) const {
    const int key = warp_ * kKeys + gpu::TokenPart::token();
    std::uint8_t* const first = tile.rows[key] + 2 * gpu::TokenPart::first_value();
    return {first, first + 16, 128, gpu::holds_fp4(params_, position + key >= item_.request.length)};
  }

  __device__ void look_up() {
    values_ = next_.part(params_, false);
    rest_ = next_.part(params_, true);
    seen_ = __ballot_sync(Warp::kAll, values_ != nullptr);
    position_ += Warp::kThreads / kKeys * kStageKeys;
    next_ = gpu::KeyPlace<Launch>(params_, item_, position_);
  }

  // Eight lanes take a key.
  template <int kBytes>
  __device__ void copy(Keys& tile, int first_byte, const std::uint16_t* looked_up) const {
    const int key = Warp::lane() / 8;
    const int byte = Warp::lane() % 8 * 16;
    const auto* source = reinterpret_cast<const std::uint8_t*>(gpu::pointer_from_lane(looked_up, first_lane_ + key));
    std::uint8_t* target = tile.rows[warp_ * kKeys + key] + first_byte;
#pragma unroll
    for (int i = 0; i < kBytes; i += 128) {
      if (i + byte < kBytes)
        ptx::copy_async_or_zero<lesser(kBytes, 16)>(target + i + byte, source + i + byte, source != nullptr);
    }
  }

  const Launch& params_;
  const gpu::WorkItem& item_;
  int warp_;
  int position_;  // of `next_`
  gpu::KeyPlace<Launch> next_;
  const std::uint16_t* values_ = nullptr;
  const std::uint16_t* rest_ = nullptr;
  unsigned seen_ = 0;   // a bit for each lane's key
  int first_lane_ = 0;  // of those that hold the next stage's keys
};

}  // namespace kvsieve::portable
