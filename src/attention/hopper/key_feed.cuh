// How the four warps of a warpgroup find an item's keys and load them, each 16 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/gpu/token_rows.cuh"
#include "attention/hopper/key_runs.cuh"
#include "attention/hopper/tile.cuh"
#include "attention/hopper/warp_rows.cuh"
#include "cuda/ptx/sm90.cuh"

namespace kvsieve::hopper {

// A bit for each key of a tile.
struct alignas(8) SeenKeys {
  std::uint16_t of_warp[kWarpgroupWarps];

  // From a ballot of the lanes that have looked a key up.
  __device__ void set(const WarpRows& rows, unsigned lanes) {
    of_warp[rows.first() / WarpRows::kCount] = static_cast<std::uint16_t>(lanes);
  }

  __device__ std::uint64_t bits() const { return *reinterpret_cast<const std::uint64_t*>(of_warp); }
};

// For each key of a union's tile, the octets of queries that see it. The keys of a lane's columns are adjacent.
struct alignas(16) KeyOctets {
  std::uint8_t bytes[Tile::kRows];

  __device__ std::uint8_t& of(int key) { return bytes[key / 2 % 4 * 16 + key / 8 * 2 + key % 2]; }

  // By a warp, before it starts to load those keys.
  __device__ void set(const WarpRows& rows, unsigned octets) {
    if (!WarpRows::looks_up_rest()) of(rows.looked_up()) = static_cast<std::uint8_t>(octets);
    __syncwarp();
  }
};

// Where a warp's keys of one tile come from.
struct KeyRows {
  static_assert(WarpRows::kCount == KeyRuns::kKeys);

  // At the barrier that tells when a tile has landed: each thread's copies, and each warp's other writes.
  static constexpr int kArrivals = kWarpgroupThreads + kWarpgroupWarps;

  const std::uint16_t* looked_up;  // as WarpRows says
  KeyRuns::Start run;
  unsigned octets;  // in a union

  // Starts to copy the latent values of 16-bit keys, or their rope values into the target's last panel, or both.
  // `seen` is written unless it is null.
  template <bool kLatent, bool kRope, int kTargetPanels, class IsReadOnce>
  __device__ void start_panels(Panels<kTargetPanels>& target, const WarpRows& rows, const KeyRuns& runs,
                               IsReadOnce is_read_once, ptx::MemoryBarrier& landed, SeenKeys* seen) const {
    constexpr int kPanels = kLatent ? kLatentPanels : 0;
    const unsigned bits = __ballot_sync(Warp::kAll, looked_up != nullptr);
    if (!run.exists()) rows.start_loading<kPanels, kRope>(target, looked_up);
    landed.arrive_after_copies();
    if (ptx::elect_one()) {
      if (seen != nullptr) seen->set(rows, bits);
      landed.arrive_expecting(run.exists() ? (kPanels + kRope) * KeyRuns::kBoxBytes : 0);
      if (run.exists()) {
        const std::uint64_t policy = is_read_once() ? ptx::evict_first_policy() : ptx::evict_normal_policy();
        const auto copy = [&](int panel, const CUtensorMap& map, int x) {
          ptx::tensor_copy_3d(target.panels[panel] + rows.first() * 128, &map, x, run.y, run.z, landed, policy);
        };
#pragma unroll
        for (int i = 0; i < kPanels; ++i) copy(i, runs.latent, i * 128);
        if (kRope) copy(kTargetPanels - 1, runs.rope, 0);
      }
    }
    __syncwarp();
  }

  // Starts to copy whole keys.
  template <class IsReadOnce>
  __device__ void start_loading(Tile& tile, const WarpRows& rows, const KeyRuns& runs, IsReadOnce is_read_once,
                                ptx::MemoryBarrier& landed, SeenKeys& seen) const {
    start_panels<true, true>(tile, rows, runs, is_read_once, landed, &seen);
  }

  // The same for packed tokens. The copy engine is the faster way from memory, and the slower one from L2.
  template <class Format, class IsReadOnce>
  __device__ void start_loading(gpu::TokenRows<Format, Tile::kRows>& tile, const WarpRows& rows, const KeyRuns&,
                                IsReadOnce is_read_once, ptx::MemoryBarrier& landed, SeenKeys& seen) const {
    constexpr int kBytes = Format::kAdjacentBytes;
    const unsigned bits = __ballot_sync(Warp::kAll, looked_up != nullptr);
    const bool in_bulk = is_read_once() && bits == Warp::kAll;
    std::uint8_t* own_row = tile.rows[rows.looked_up()];
    if (!in_bulk) copy_chunks<kBytes / 16>(tile, rows);
    if (Format::kRestIsApart && WarpRows::looks_up_rest())
      ptx::copy_async_or_zero<lesser(Format::kRestBytes, 16)>(own_row + Format::kValueBytes, looked_up,
                                                              looked_up != nullptr);
    landed.arrive_after_copies();
    if (ptx::elect_one()) {
      seen.set(rows, bits);
      landed.arrive_expecting(in_bulk ? WarpRows::kCount * kBytes : 0);
    }
    if (in_bulk && !WarpRows::looks_up_rest())
      ptx::bulk_copy(own_row, looked_up, kBytes, landed, ptx::evict_first_policy());
    __syncwarp();
  }

 private:
  // The whole warp copies the first 32 chunks of a token, and then the other chunks of several.
  template <int kChunks, class Keys>
  __device__ void copy_chunks(Keys& tile, const WarpRows& rows) const {
    constexpr int kTailChunks = kChunks - Warp::kThreads;

    // The lane copies this chunk of key `first_key`, and of those `step` further on.
    const auto copy = [&](int chunk, int first_key, int step) {
      std::uint8_t* target = tile.rows[rows.first() + first_key] + 16 * chunk;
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
};

// Looks a warp's keys up one tile ahead.
template <class Launch>
class KeyFeed {
 public:
  __device__ KeyFeed(const Launch& params, const KeyRuns& runs, const gpu::WorkItem& item, const WarpRows& rows,
                     int first_key)
      : params_(params), runs_(runs), item_(item), rows_(rows), next_(params, item, first_key + rows.looked_up()) {}

  // The tiles are taken in order.
  __device__ KeyRows take(int position) {
    KeyRows keys{next_.part(params_, WarpRows::looks_up_rest())};
    if constexpr (gpu::kIsDense<Launch>) keys.run = runs_.find(params_, next_, keys.looked_up != nullptr);
    if constexpr (gpu::kIsUnion<Launch>) keys.octets = next_.octets();
    next_ = gpu::KeyPlace<Launch>(params_, item_, position + Tile::kRows + rows_.looked_up());
    return keys;
  }

 private:
  const Launch& params_;
  const KeyRuns& runs_;
  const gpu::WorkItem& item_;
  WarpRows rows_;
  gpu::KeyPlace<Launch> next_;
};

}  // namespace kvsieve::hopper
