// Pairs of float16 or bfloat16 values, as the tensor cores take them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "attention/params.h"
#include "cuda/ptx/sm80.cuh"
#include "formats/e4m3.cuh"
#include "formats/widen.cuh"

namespace kvsieve::gpu {

template <class Half>
inline constexpr bool kIsBfloat = std::is_same_v<Half, __nv_bfloat16>;

// Calls call(Half{}) for the type of the queries.
template <class Call>
void with_half(const QueryParams& params, Call call) {
  if (params.dtype == DType::kFloat16) return call(__half{});
  call(__nv_bfloat16{});
}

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

// d += a [16 x 16] * b [16 x 8]
template <class Operand>
__device__ __forceinline__ void add_product(float (&d)[4], uint4 a, uint2 b) {
  if constexpr (kIsBfloat<Operand>) {
    ptx::mma_16x8x16_bfloat(d, {a.x, a.y, a.z, a.w}, b.x, b.y);
  } else {
    ptx::mma_16x8x16(d, {a.x, a.y, a.z, a.w}, b.x, b.y);
  }
}

using ptx::widen_e4m3;

// A transposed load gives a lane two E4M3 values of two keys. These are the keys' first values, and their second.
__device__ __forceinline__ uint2 widen_transposed_e4m3(std::uint32_t word) {
  return widen_e4m3(ptx::permute(word, 0, 0x3120));
}

// Queries meet widened keys in float16. In a unit that brings the largest of some bfloat16 values to between 2^5 and
// 2^16, that holds them exactly down to 2^-22 of it.
class QueryUnit {
 public:
  static constexpr float kUsual = 0x1p-9F;  // taken wherever it fits

  __device__ void include(std::uint32_t pair) {
    tops_ = __hmax2(tops_, __habs2(reinterpret_cast<const __nv_bfloat162&>(pair)));
  }

  // By whole warps: also the values of the lane at this distance.
  __device__ void include_lane(int distance) { tops_ = __hmax2(tops_, __shfl_xor_sync(0xffffffffU, tops_, distance)); }

  // After the last value. Returns the unit.
  __device__ float choose() {
    const float top = fmaxf(__low2float(tops_), __high2float(tops_));
    const bool is_usual = (top == 0.0F) | ((top >= 0x1p5F * kUsual) & (top < 0x1p16F * kUsual));
    const float own = __uint_as_float(__float_as_uint(fmaxf(top, 0x1p-112F)) & 0x7f800000U) * 0x1p-14F;
    const float unit = is_usual ? kUsual : own;
    inverse_ = __uint_as_float(0x7f000000U - __float_as_uint(unit));
    return unit;
  }

  __device__ std::uint32_t in_units(std::uint32_t pair) const {
    return pack_pair<__half>(__uint_as_float(pair << 16) * inverse_, __uint_as_float(pair & 0xffff0000U) * inverse_);
  }

  // Of 16 values. A lane gets four neighbouring values of an FP8 key, where a product expects two and two more eight
  // further on, so they are put in that order too.
  __device__ void convert(uint4& first, uint4& second) const {
    const uint4 a = first;
    const uint4 b = second;
    first = {in_units(a.x), in_units(a.z), in_units(b.x), in_units(b.z)};
    second = {in_units(a.y), in_units(a.w), in_units(b.y), in_units(b.w)};
  }

 private:
  __nv_bfloat162 tops_ = __float2bfloat162_rn(0.0F);
  float inverse_;
};

// What a lane has of two keys' E4M3 values, as the first operand of a product.
__device__ __forceinline__ uint4 widen_keys(std::uint32_t first_key, std::uint32_t second_key) {
  const uint2 first = widen_e4m3(first_key);
  const uint2 second = widen_e4m3(second_key);
  return {first.x, second.x, first.y, second.y};
}

// Byte `index` of a word of UE8M0 scales. The smallest comes out as zero, and NaN as infinity.
__device__ __forceinline__ float ue8m0_scale(std::uint32_t word, int index) {
  return __uint_as_float((word >> 8 * index & 0xffU) << 23);
}

__device__ __forceinline__ float finite_or_zero(float value) { return isfinite(value) ? value : 0.0F; }

template <class Half>
__device__ __forceinline__ std::uint32_t finite_or_zeros(std::uint32_t pair) {
  constexpr std::uint32_t kExponents = kIsBfloat<Half> ? 0x7f807f80U : 0x7c007c00U;
  return pair & __vcmpne2(pair & kExponents, kExponents);
}

// Threads 0 .. kThreads - 1 replace NaN and infinity by zeros.
template <class Half, int kThreads>
__device__ __forceinline__ void make_finite(void* values, int bytes, int thread) {
  auto* pairs = static_cast<std::uint32_t*>(values);
#pragma unroll 1
  for (int i = thread; i < bytes / 4; i += kThreads) pairs[i] = finite_or_zeros<Half>(pairs[i]);
}

}  // namespace kvsieve::gpu
