// A key's scales, computed the same way on every device so that caches match to the byte.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/fp4.h"
#include "common/fp8.h"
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

// max(amax, 1e-4) / largest_code, for the largest magnitude_bits among some values.
KVSIEVE_HOST_DEVICE float scale_onto(float largest_code, std::uint32_t amax_bits, ScaleRounding rounding) {
  constexpr float kSmallestAmax = 1e-4F;
  constexpr std::uint32_t kExponentMask = 0x7F800000U;
  constexpr std::uint32_t kMantissaMask = 0x007FFFFFU;
  constexpr std::uint32_t kQuietNan = 0x7FC00000U;

  if (amax_bits > kExponentMask) return float_from_bits(kQuietNan);  // devices differ in the NaN that they compute
  const float scale = greater(float_from_bits(amax_bits), kSmallestAmax) / largest_code;
  if (rounding == ScaleRounding::kNone) return scale;
  return float_from_bits((magnitude_bits(scale) + kMantissaMask) & kExponentMask);
}

// The UE8M0 byte of a power of two. An infinity and a NaN both give the NaN byte.
KVSIEVE_HOST_DEVICE std::uint8_t scale_byte(float scale) { return magnitude_bits(scale) >> 23; }

// The scale of an FP8 key, or of a group of a token's FP8 values.
KVSIEVE_HOST_DEVICE float key_scale(std::uint32_t amax_bits, ScaleRounding rounding) {
  return scale_onto(kE4m3Max, amax_bits, rounding);
}

// The scale of a group of FP4 values. A group that holds a NaN or an infinity gets the NaN byte and codes of zero.
class GroupScale {
 public:
  KVSIEVE_HOST_DEVICE explicit GroupScale(std::uint32_t amax_bits)
      : scale_(scale_onto(kE2m1Max, amax_bits, ScaleRounding::kUpToPowerOfTwo)) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t byte() const { return scale_byte(scale_); }

  // The byte of two neighbouring values.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t encode(float even, float odd) const {
    return byte() == 0xFF ? 0 : float_to_e2m1(even / scale_) | float_to_e2m1(odd / scale_) << 4;
  }

 private:
  float scale_;
};

}  // namespace kvsieve
