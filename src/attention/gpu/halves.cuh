// Pairs of float16 or bfloat16 values, as the tensor cores take them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/ptx.cuh"
#include "common/widen.cuh"

namespace kvsieve::gpu {

template <class Half>
inline constexpr bool kIsBfloat = std::is_same_v<Half, __nv_bfloat16>;

template <class Half>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  if constexpr (kIsBfloat<Half>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

// Eight results of a product, which cover 16 x 16, as the first operand of another. Each row is scaled.
template <class Half>
__device__ __forceinline__ uint4 pack_square(const float* values, float2 scales = {1.0F, 1.0F}) {
  return {pack_pair<Half>(values[0] * scales.x, values[1] * scales.x),
          pack_pair<Half>(values[2] * scales.y, values[3] * scales.y),
          pack_pair<Half>(values[4] * scales.x, values[5] * scales.x),
          pack_pair<Half>(values[6] * scales.y, values[7] * scales.y)};
}

// Four E4M3 values as two pairs of float16, exactly.
__device__ __forceinline__ uint2 widen_e4m3(std::uint32_t word) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
#else
  const auto widen = [&](std::uint32_t selector) {
    const std::uint32_t small = portable::widen_odd_bytes_or_nan(ptx::permute(word, 0, selector));
    const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(small), __float2half2_rn(256.0F));
    return reinterpret_cast<const std::uint32_t&>(pair);
  };
  pairs = {widen(0x1404), widen(0x3424)};
#endif
  return pairs;
}

// Byte `index` of a word of UE8M0 scales. The smallest comes out as zero, and NaN as infinity.
__device__ __forceinline__ float ue8m0_scale(std::uint32_t word, int index) {
  return __uint_as_float((word >> 8 * index & 0xffU) << 23);
}

// Threads 0 .. kThreads - 1 replace NaN and infinity by zeros.
template <class Half, int kThreads>
__device__ __forceinline__ void make_finite(void* values, int bytes, int thread) {
  constexpr std::uint32_t kExponents = kIsBfloat<Half> ? 0x7f807f80U : 0x7c007c00U;
  auto* pairs = static_cast<std::uint32_t*>(values);
#pragma unroll 1
  for (int i = thread; i < bytes / 4; i += kThreads) pairs[i] &= __vcmpne2(pairs[i] & kExponents, kExponents);
}

}  // namespace kvsieve::gpu
