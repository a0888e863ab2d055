// A worker's segment of a tile, in bfloat16 and in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "attention/gpu/widening.cuh"
#include "attention/hopper/sliced/storage.cuh"

namespace kvsieve::hopper::sliced {

// Widened values are in this unit.
template <class Record>
inline constexpr float kUnit = std::is_same_v<Record, Fp4Record> ? 0x1p8F : 1.0F;

// Of each eight keys, lane l has key l / 4, and of that the 16 values from 16 (l % 4) on. They share a scale. Of each
// eight of them, pair j has values j and j + 4, as the nibbles of a word fall most cheaply.
struct Slice {
  std::uint32_t pairs[kKeys / 8][8];

  __device__ void widen(Fp4Record, const std::uint8_t* records, int segment) {
    const std::uint8_t* const first = records + Warp::lane() / 4 * Fp4Record::kBytes;
    const int block = 4 * segment + Warp::lane() % 4;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const std::uint8_t* const record = first + 8 * i * Fp4Record::kBytes;
      const uint2 codes = reinterpret_cast<const uint2*>(record)[block];
      const float scale =
          halves(gpu::widen_e4m3(record[Fp4Record::kCodeBytes + block]).x).x * (0x1p126F / kUnit<Fp4Record>);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        pairs[i][j] = times(tiny_e2m1(j < 4 ? codes.x : codes.y, j % 4), __float_as_uint(scale));
    }
  }

  __device__ void widen(Fp8Record, const std::uint8_t* records, int segment) {
    const std::uint8_t* const first = records + Warp::lane() / 4 * Fp8Record::kBytes;
    const int block = 4 * segment + Warp::lane() % 4;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const std::uint8_t* const record = first + 8 * i * Fp8Record::kBytes;
      const uint4 codes = reinterpret_cast<const uint4*>(record)[block];
      const std::uint32_t scale = gpu::bfloat_of_ue8m0(record[Fp8Record::kCodeBytes + block / 2]) << 16;
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const uint2 low = gpu::widen_e4m3(j < 4 ? codes.x : codes.z);
        const uint2 high = gpu::widen_e4m3(j < 4 ? codes.y : codes.w);
        const float2 lows = halves(j % 4 == 0 ? low.x : low.y);
        const float2 highs = halves(j % 4 == 0 ? high.x : high.y);
        pairs[i][j] = times(gpu::pack_pair<__nv_bfloat16>(lows.x, highs.x), scale);
        pairs[i][j + 1] = times(gpu::pack_pair<__nv_bfloat16>(lows.y, highs.y), scale);
      }
    }
  }

  // Of eight 16-bit values, in the same order.
  __device__ static std::uint32_t pair_of(uint4 values, int j) {
    return ptx::permute(j < 2 ? values.x : values.y, j < 2 ? values.z : values.w, j % 2 == 0 ? 0x5410 : 0x7632);
  }

 private:
  __device__ static float2 halves(std::uint32_t pair) { return __half22float2(reinterpret_cast<const __half2&>(pair)); }

  // Nibbles j and j + 4, times 2^-126: a code's sign goes to the sign, and its other bits to both sides of the point
  // between exponent and mantissa. Two neighbouring nibbles share the work of spreading them.
  __device__ static std::uint32_t tiny_e2m1(std::uint32_t codes, int j) {
    constexpr std::uint32_t kSigns = 0x88008800U;
    const std::uint32_t signs = j < 2 ? codes << 8 : codes;
    const std::uint32_t sizes = j < 2 ? codes << 2 : codes >> 6;
    std::uint32_t spread;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(spread) : "r"(signs), "r"(sizes), "n"(kSigns));
    return (j % 2 == 0 ? spread << 4 : spread) & 0x81c081c0U;
  }

  // The scale is the upper half of its word.
  __device__ static std::uint32_t times(std::uint32_t pair, std::uint32_t scale) {
    const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair),
                                           __high2bfloat162(reinterpret_cast<const __nv_bfloat162&>(scale)));
    return reinterpret_cast<const std::uint32_t&>(product);
  }
};

}  // namespace kvsieve::hopper::sliced
