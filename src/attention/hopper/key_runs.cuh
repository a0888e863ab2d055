// Runs of 16 keys that are neighbours in the cache. The copy engine can bring those, which takes far fewer
// instructions.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/params.h"
#include "cuda/ptx/sm90.cuh"
#include "cuda/team.cuh"
#include "cuda/tensor_map.cuh"

namespace kvsieve::hopper {

// A run lies on one page. If pages hold one key, they are described as one page that holds them all.
struct KeyRuns {
  static constexpr int kKeys = 16;
  static constexpr int kBoxBytes = kKeys * 128;

  // The coordinates of a run's first key.
  struct Start {
    int y = -1;
    int z = 0;

    __device__ bool exists() const { return y >= 0; }
  };

  CUtensorMap latent;
  CUtensorMap rope;
  bool are_mapped;

  static KeyRuns of(const SparseParams& /*params*/) { return {}; }

  // FP8 keys stay unmapped, as do those with strides that the copy engine refuses.
  static KeyRuns of(const AttentionParams& params) {
    const auto map = [&](CUtensorMap& target, const Vectors<const std::uint16_t>& keys, cuuint64_t values) {
      const bool is_flat = params.page_size == 1;
      const auto run_keys = static_cast<cuuint64_t>(is_flat ? params.num_pages : int{params.page_size});
      const std::int64_t key_stride = is_flat ? keys.outer_stride : keys.inner_stride;
      if (run_keys < kKeys || params.num_pages == 0 || key_stride <= 0 || keys.outer_stride <= 0) return false;
      const ByteTensor tensor{
          keys.data,
          {2 * values, run_keys, static_cast<cuuint64_t>(is_flat ? 1 : params.num_pages)},
          {static_cast<cuuint64_t>(2 * key_stride), static_cast<cuuint64_t>(2 * keys.outer_stride)}};
      return encode_tensor_map(target, tensor, {128, kKeys, 1}, CU_TENSOR_MAP_SWIZZLE_128B) == CUDA_SUCCESS;
    };
    KeyRuns runs{};
    runs.are_mapped = params.format == kHalfTokens && map(runs.latent, params.keys.latent, HalfToken::kLatentValues) &&
                      map(runs.rope, params.keys.rope, HalfToken::kRopeValues);
    return runs;
  }

  __device__ void prefetch() const {
    if (!are_mapped) return;
    ptx::prefetch_tensor_map(&latent);
    ptx::prefetch_tensor_map(&rope);
  }

  // By a warp, whose lane l has key l % 16.
  __device__ Start find(const AttentionParams& params, const gpu::KeyPlace<gpu::AttentionLaunch>& key,
                        bool is_seen) const {
    const bool is_flat = params.page_size == 1;
    const Start own{is_flat ? key.page() : key.offset(), is_flat ? 0 : key.page()};
    const int first = gpu::Warp::from_lane(own.y, 0);
    const int page = gpu::Warp::from_lane(own.z, 0);
    const bool follows = is_seen && own.y - gpu::Warp::lane() % kKeys == first;
    return __all_sync(gpu::Warp::kAll, follows) && are_mapped ? Start{first, page} : Start{};
  }
};

}  // namespace kvsieve::hopper
