// A key's FP8 scale, computed the same way on every device so that caches match to the byte.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/portability.h"
#include "kvsieve/cache.h"

namespace kvsieve {

// The bits of |value|. They order as magnitudes do, with NaN on top, so their maximum keeps a NaN.
KVSIEVE_HOST_DEVICE std::uint32_t magnitude_bits(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits & 0x7FFFFFFFU;
}

KVSIEVE_HOST_DEVICE float float_from_bits(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// max(amax, 1e-4) / 448, for the largest magnitude_bits among a key's values.
KVSIEVE_HOST_DEVICE float key_scale(std::uint32_t amax_bits, ScaleRounding rounding) {
  constexpr float kSmallestAmax = 1e-4F;
  constexpr float kLargestE4M3 = 448.0F;
  constexpr std::uint32_t kExponentMask = 0x7F800000U;
  constexpr std::uint32_t kMantissaMask = 0x007FFFFFU;
  constexpr std::uint32_t kQuietNan = 0x7FC00000U;

  if (amax_bits > kExponentMask) return float_from_bits(kQuietNan);  // devices differ in the NaN that they compute
  const float scale = greater(float_from_bits(amax_bits), kSmallestAmax) / kLargestE4M3;
  if (rounding == ScaleRounding::kNone) return scale;
  return float_from_bits((magnitude_bits(scale) + kMantissaMask) & kExponentMask);
}

}  // namespace kvsieve
