// The steps that the GPU's store calls share. A warp takes a vector, four adjacent values to a lane.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "formats/key_scale.h"

namespace kvsieve::gpu {

inline constexpr int kLanes = 32;
inline constexpr int kValuesPerLane = 4;

using LaneValues = float[kValuesPerLane];

// The largest magnitude_bits in this lane's group of kValuesPerScale values. The whole warp calls it.
template <int kValuesPerScale>
__device__ __forceinline__ std::uint32_t group_amax_bits(const LaneValues& values) {
  constexpr unsigned kAllLanes = 0xFFFFFFFFU;
  constexpr int kLanesPerGroup = kValuesPerScale / kValuesPerLane;
  std::uint32_t bits = 0;
#pragma unroll
  for (const float value : values) bits = greater(bits, magnitude_bits(value));
  if constexpr (kLanesPerGroup == kLanes) {
    bits = __reduce_max_sync(kAllLanes, bits);
  } else {
#pragma unroll
    for (int distance = 1; distance < kLanesPerGroup; distance *= 2) {
      bits = greater(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    }
  }
  return bits;
}

// The E4M3 codes of values / scale.
__device__ __forceinline__ std::uint32_t encode_e4m3(const LaneValues& values, float scale) {
  std::uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) {
    codes |= std::uint32_t{__nv_cvt_float_to_fp8(values[i] / scale, __NV_SATFINITE, __NV_E4M3)} << (8 * i);
  }
  return codes;
}

}  // namespace kvsieve::gpu
