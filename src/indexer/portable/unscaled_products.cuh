// mma.sync on vectors without scales, as they lie in memory. Four lanes load a run of a vector, 16 neighbouring bytes
// each. Both sides of a product have their values in the same order, so none changes lanes.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "formats/e4m3.cuh"
#include "formats/paged_cache.h"
#include "formats/unscaled_keys.h"

namespace kvsieve::portable {

inline constexpr int kRunBytes = 4 * kChunkBytes;

// A null vector is zeros.
__device__ __forceinline__ uint4 load_run(const std::uint8_t* vector, int first_byte) {
  if (vector == nullptr) return {};
  return __ldca(reinterpret_cast<const uint4*>(vector + first_byte) + gpu::Warp::lane() % 4);
}

// A lane's values for two steps of a product, in 16 bits. A run of bfloat16 has one such pair, and one of float8 two.
template <bool kIsBfloat16>
__device__ __forceinline__ uint4 step_pair(uint4 run, int index) {
  if constexpr (kIsBfloat16) return run;
  const uint2 first = ptx::widen_e4m3(index == 0 ? run.x : run.z);
  const uint2 second = ptx::widen_e4m3(index == 0 ? run.y : run.w);
  return {first.x, first.y, second.x, second.y};
}

// `upper` and `lower` are of rows lane / 4 and lane / 4 + 8 of the product, and `column` of column lane / 4.
template <bool kIsBfloat16>
__device__ __forceinline__ void add_step_pair(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) {
  constexpr auto kAdd = kIsBfloat16 ? ptx::mma_16x8x16_bfloat : ptx::mma_16x8x16;
  kAdd(sums, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
  kAdd(sums, {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
}

// The same for whole runs.
template <bool kIsBfloat16>
__device__ __forceinline__ void add_run(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) {
#pragma unroll
  for (int i = 0; i < (kIsBfloat16 ? 1 : 2); ++i) {
    add_step_pair<kIsBfloat16>(sums, step_pair<kIsBfloat16>(upper, i), step_pair<kIsBfloat16>(lower, i),
                               step_pair<kIsBfloat16>(column, i));
  }
}

// Adds a head's part to a score. A dot product that is not finite gives NaN.
template <bool kMayBeInfinite>
__device__ __forceinline__ float add_head(float sum, float dot, float weight) {
  return fmaf(ptx::relu(kMayBeInfinite ? fmaf(dot, 0.0F, dot) : dot), weight, sum);
}

// Calls call<kIsBfloat16, kDim>().
template <class Call>
void with_unscaled_keys(UnscaledKeys format, Call call) {
  const auto with_dim = [&]<int kDim> {
    format.is_bfloat16 ? call.template operator()<true, kDim>() : call.template operator()<false, kDim>();
  };
  format.dim == 128 ? with_dim.template operator()<128>() : with_dim.template operator()<256>();
}

}  // namespace kvsieve::portable
