// Products of 16 queries with 16 keys, or with 16 of their values, by mma.sync.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"

namespace kvsieve::portable {

// A product's results for 16 queries by 16 keys or values, laid out as in OnlineSoftmax.
using Square = float[8];

// square += a * b, where `left` and `right` are b's first and last eight columns.
template <class Operand>
__device__ __forceinline__ void add_product(float* square, uint4 a, uint2 left, uint2 right) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    gpu::add_product<Operand>(*reinterpret_cast<float (*)[4]>(square + 4 * i), a, i == 0 ? left : right);
}

// The even values become the first eight columns.
__device__ __forceinline__ void add_bytes(float* square, uint4 weights, std::uint32_t first_keys,
                                          std::uint32_t last_keys) {
  const uint2 first = gpu::widen_transposed_e4m3(first_keys);
  const uint2 last = gpu::widen_transposed_e4m3(last_keys);
  add_product<__half>(square, weights, {first.x, last.x}, {first.y, last.y});
}

// Writes the lane's part of its first or second row, as the 16 values from `first` on. kIsFp8 is for add_bytes' sums.
template <class Half, bool kIsPartial, bool kIsFp8>
__device__ __forceinline__ void write_row(const gpu::ResultRow& target, int first, const float* square, int row,
                                          float factor) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* own = square + 2 * row + i * (kIsFp8 ? 1 : 4);
    const int pair = kIsFp8 ? gpu::Warp::lane() % 4 * 2 + i : gpu::Warp::lane() % 4 + i * 4;
    target.write_pair<Half, kIsPartial>(first, pair, own[0] * factor, own[kIsFp8 ? 4 : 1] * factor);
  }
}

}  // namespace kvsieve::portable
