// How the four warps of a warpgroup find an item's keys and load them, each 16 rows of every tile.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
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

// Where a warp's keys of one tile come from.
struct KeyRows {
  static_assert(WarpRows::kCount == KeyRuns::kKeys);

  // At the barrier that tells when a tile has landed: each thread's copies, and each warp's other writes.
  static constexpr int kArrivals = kWarpgroupThreads + kWarpgroupWarps;

  const std::uint16_t* looked_up;  // as WarpRows says
  KeyRuns::Start run;

  // Starts to copy 16-bit keys into so many latent panels. With `with_rope` that panel follows, and `seen` is written.
  template <int kPanels, class IsReadOnce>
  __device__ void start_loading(Tile& tile, const WarpRows& rows, int first_panel, bool with_rope, const KeyRuns& runs,
                                IsReadOnce is_read_once, ptx::MemoryBarrier& landed, SeenKeys& seen) const {
    const unsigned bits = __ballot_sync(Warp::kAll, looked_up != nullptr);
    if (!run.exists()) rows.start_loading<kPanels>(tile, first_panel, with_rope, looked_up);
    landed.arrive_after_copies();
    if (!ptx::elect_one()) return;

    if (with_rope) seen.set(rows, bits);
    landed.arrive_expecting(run.exists() ? (kPanels + with_rope) * KeyRuns::kBoxBytes : 0);
    if (!run.exists()) return;
    const std::uint64_t policy = is_read_once() ? ptx::evict_first_policy() : ptx::evict_normal_policy();
    const auto copy = [&](int panel, const CUtensorMap& map, int map_panel) {
      ptx::tensor_copy_3d(tile.panels[panel] + rows.first() * 128, &map, map_panel * 128, run.y, run.z, landed, policy);
    };
#pragma unroll
    for (int i = 0; i < kPanels; ++i) copy(first_panel + i, runs.latent, first_panel + i);
    if (with_rope) copy(kLatentPanels, runs.rope, 0);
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
