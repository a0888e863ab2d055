// Pairs of float16 or bfloat16 values, as the tensor cores take them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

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

// With zeros for NaN and infinity.
template <class Half>
__device__ __forceinline__ std::uint32_t finite_pair(std::uint32_t pair) {
  constexpr std::uint32_t kExponents = kIsBfloat<Half> ? 0x7f807f80U : 0x7c007c00U;
  return pair & __vcmpne2(pair & kExponents, kExponents);
}

}  // namespace kvsieve::gpu
