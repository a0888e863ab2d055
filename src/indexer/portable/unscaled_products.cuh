// mma.sync on vectors without scales, as they lie in memory. Four lanes load a run of a vector, 16 neighbouring bytes
// each. Both sides of a product have their values in the same order, so none changes lanes.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "formats/paged_cache.h"
#include "formats/widen.cuh"

namespace kvsieve::portable {

inline constexpr int kRunBytes = 4 * kChunkBytes;

// A null vector is zeros.
__device__ __forceinline__ uint4 load_run(const std::uint8_t* vector, int first_byte) {
  if (vector == nullptr) return {};
  return __ldca(reinterpret_cast<const uint4*>(vector + first_byte) + gpu::Warp::lane() % 4);
}

// `upper` and `lower` are of rows lane / 4 and lane / 4 + 8 of the product, and `column` of column lane / 4. Products
// of float8 come out 2^-16 times their own.
template <bool kIsBfloat16>
__device__ __forceinline__ void add_run(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) {
  if constexpr (kIsBfloat16) {
    ptx::mma_16x8x16_bfloat(sums, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
    ptx::mma_16x8x16_bfloat(sums, {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
  } else {
    const auto add = [&](std::uint32_t a, std::uint32_t b, std::uint32_t c) {
      const auto odd = [](std::uint32_t word) { return widen_odd_bytes_or_nan(word); };
      ptx::mma_16x8x16(sums, {odd(a << 8), odd(b << 8), odd(a), odd(b)}, odd(c << 8), odd(c));
    };
    add(upper.x, lower.x, column.x);
    add(upper.y, lower.y, column.y);
    add(upper.z, lower.z, column.z);
    add(upper.w, lower.w, column.w);
  }
}

}  // namespace kvsieve::portable
