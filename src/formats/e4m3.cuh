// E4M3 to float16, with the conversion of sm_89 and later where there is one.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "formats/widen.cuh"

namespace kvsieve::ptx {

#if __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsE4m3 = true;
#else
inline constexpr bool kConvertsE4m3 = false;
#endif

// Four values as two pairs, exactly.
__device__ __forceinline__ uint2 widen_e4m3(std::uint32_t word) {
  uint2 pairs;
  if constexpr (kConvertsE4m3) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
  } else {
    const auto widen = [&](std::uint32_t selector) {
      const std::uint32_t small = portable::widen_odd_bytes_or_nan(permute(word, 0, selector));
      const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(small), __float2half2_rn(256.0F));
      return reinterpret_cast<const std::uint32_t&>(pair);
    };
    pairs = {widen(0x1404), widen(0x3424)};
  }
  return pairs;
}

}  // namespace kvsieve::ptx
