// The steps that the GPU's store calls share. A warp takes a vector, and a lane four or eight adjacent values.
#pragma once

#include <cstdint>

#include "formats/codes.h"

namespace kvsieve::gpu {

inline constexpr int kLanes = 32;

// The largest magnitude_bits in this lane's scale block of kValuesPerScale values. The whole warp calls it.
template <int kValuesPerScale, int kCount>
__device__ __forceinline__ std::uint32_t shared_amax_bits(const float (&values)[kCount]) {
  constexpr unsigned kAllLanes = 0xFFFFFFFFU;
  constexpr int kLanesPerScale = kValuesPerScale / kCount;
  std::uint32_t bits = 0;
#pragma unroll
  for (const float value : values) bits = greater(bits, magnitude_bits(value));
  if constexpr (kLanesPerScale == kLanes) {
    bits = __reduce_max_sync(kAllLanes, bits);
  } else {
#pragma unroll
    for (int distance = 1; distance < kLanesPerScale; distance *= 2) {
      bits = greater(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    }
  }
  return bits;
}

// Quantises the lane's values, which are those from `first` on, if they are among the codes. The whole warp calls it.
template <class Format, int kCount>
__device__ __forceinline__ void store_codes(const float (&values)[kCount], unsigned first, ScaleRounding rounding,
                                            const CodePlace& place) {
  static_assert(kLanes * kCount % Format::kValuesPerScale == 0, "a warp holds whole scale blocks");
  const typename Format::BlockQuantiser quantiser(shared_amax_bits<Format::kValuesPerScale>(values), rounding);
  if (first >= Format::kCodes) return;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) store_as(Format::code_address(first + i, place), quantiser.codes(values + i));
  if (first % Format::kValuesPerScale == 0) Format::store_scale(quantiser, first, place);
}

}  // namespace kvsieve::gpu
