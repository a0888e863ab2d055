// Four warps fill a crew's ring, each with four keys of every tile. A warp looks up its keys of eight tiles at once,
// and those of the next eight meanwhile. An unseen key is all zeros.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/narrow/storage.cuh"
#include "common/ptx_sm90.cuh"

namespace kvsieve::narrow {

template <class Storage, TokenFormat kFormat, class Launch>
class KeyLoader {
  using Keys = Tile<kFormat>;
  using Stage = typename Storage::Stage;

 public:
  // By one thread.
  __device__ static void init(Stage& stage) {
    stage.landed.init(Storage::kInBulk ? kGroupWarps : kGroupWarps * (Warp::kThreads + 1));
  }

  // A bit for each key of a tile that has landed.
  __device__ static unsigned seen(const Stage& stage) {
    const std::uint32_t bytes = *reinterpret_cast<const std::uint32_t*>(stage.seen);
    return ptx::permute(bytes | bytes >> 4, 0, 0x4420);
  }

  // The crew's first tile starts at `first_key`.
  __device__ KeyLoader(const Launch& params, const gpu::WorkItem& item, int first_key, int warp)
      : params_(params),
        item_(item),
        warp_(warp),
        position_(first_key + Warp::lane() / kKeys * kTileStep + warp * kKeys + Warp::lane() % kKeys),
        next_(params, item, position_) {}

  __device__ void start_next(Keys& tile, Stage& stage) {
    if (first_lane_ == 0) look_up();
    const unsigned seen = seen_ >> first_lane_ & kAllKeys;
    std::uint8_t* rows = tile.rows[warp_ * kKeys];
    if constexpr (Storage::kInBulk) {
      copy_in_bulk(rows, stage, seen);
    } else {
      copy_by_chunks(rows, stage, seen);
    }
    __syncwarp();
    first_lane_ = (first_lane_ + kKeys) % Warp::kThreads;
  }

 private:
  static constexpr int kKeys = kTileKeys / kGroupWarps;
  static constexpr unsigned kAllKeys = (1U << kKeys) - 1;
  static constexpr int kTileStep = Storage::kCrews * kTileKeys;

  __device__ void look_up() {
    values_ = next_.part(params_, false);
    rest_ = kFormat == TokenFormat::kV32 && Storage::kInBulk ? nullptr : next_.part(params_, true);
    seen_ = __ballot_sync(Warp::kAll, values_ != nullptr);
    position_ += Warp::kThreads / kKeys * kTileStep;
    next_ = gpu::KeyPlace<Launch>(params_, item_, position_);
  }

  __device__ void copy_in_bulk(std::uint8_t* rows, Stage& stage, unsigned seen) const {
    if (seen != kAllKeys) clear_unseen(rows, seen);
    const bool copies = (Warp::lane() & -kKeys) == first_lane_ && values_ != nullptr;
    std::uint8_t* row = rows + Warp::lane() % kKeys * Keys::kRowBytes;
    if constexpr (Keys::kIsV4) {  // its scales are too small for the copy engine
      if (copies) {
        ptx::copy_async_or_zero<Keys::kRestBytes>(row + Keys::kValueBytes, rest_, true);
        stage.landed.track_copies();
      }
      __syncwarp();
    }
    const bool has_rope = !Keys::kIsV4 && (Keys::kIsFp8 || params_.queries.rope.data != nullptr);
    const int bytes = Keys::kValueBytes + (has_rope ? Keys::kRestBytes : 0);
    if (ptx::elect_one()) {
      stage.seen[warp_] = static_cast<std::uint8_t>(seen);
      stage.landed.arrive_expecting(__popc(seen) * bytes);
    }
    if (!copies) return;
    const std::uint64_t policy = gpu::is_read_once<Storage::kTileQueries>(params_, item_) ? ptx::evict_first_policy()
                                                                                          : ptx::evict_normal_policy();
    const bool is_apart = !Keys::kIsFp8 && has_rope && rest_ != values_ + kLatentDim;
    ptx::bulk_copy(row, values_, is_apart ? Keys::kValueBytes : bytes, stage.landed, policy);
    if (is_apart) ptx::bulk_copy(row + Keys::kValueBytes, rest_, Keys::kRestBytes, stage.landed, policy);
  }

  __device__ static void clear_unseen(std::uint8_t* rows, unsigned seen) {
    constexpr int kChunks = Keys::kRowBytes / 16;
#pragma unroll
    for (int first = 0; first < kKeys * kChunks; first += Warp::kThreads) {
      const int chunk = first + Warp::lane();
      if ((~seen & kAllKeys) >> chunk / kChunks & 1U) reinterpret_cast<uint4*>(rows)[chunk] = {};
    }
    ptx::fence_async_proxy();  // the copy engine writes here next
    __syncwarp();
  }

  // Eight lanes take a key.
  __device__ void copy_by_chunks(std::uint8_t* rows, Stage& stage, unsigned seen) const {
    const int key = Warp::lane() / 8;
    const int byte = Warp::lane() % 8 * 16;
    const auto copy = [&]<int kBytes>(int first_byte, const std::uint16_t* own) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(gpu::pointer_from_lane(own, first_lane_ + key));
      std::uint8_t* target = rows + key * Keys::kRowBytes + first_byte;
#pragma unroll
      for (int i = 0; i < kBytes; i += 128) {
        if (i + byte < kBytes)
          ptx::copy_async_or_zero<lesser(kBytes, 16)>(target + i + byte, source + i + byte, source != nullptr);
      }
    };
    copy.template operator()<Keys::kValueBytes>(0, values_);
    copy.template operator()<Keys::kRestBytes>(Keys::kValueBytes, rest_);
    stage.landed.arrive_after_copies();
    if (Warp::lane() != 0) return;
    stage.seen[warp_] = static_cast<std::uint8_t>(seen);
    stage.landed.arrive();
  }

  const Launch& params_;
  const gpu::WorkItem& item_;
  int warp_;
  int position_;  // of `next_`
  gpu::KeyPlace<Launch> next_;
  const std::uint16_t* values_ = nullptr;
  const std::uint16_t* rest_ = nullptr;
  unsigned seen_ = 0;   // a bit for each lane's key
  int first_lane_ = 0;  // of those that hold the next tile's keys
};

}  // namespace kvsieve::narrow
