// A key's scales, computed the same way on every device so that caches match to the byte.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/portability.h"
#include "formats/fp4.h"
#include "formats/fp8.h"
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

inline constexpr float kSmallestAmax = 1e-4F;
inline constexpr std::uint32_t kExponentMask = 0x7F800000U;
inline constexpr std::uint32_t kMantissaMask = 0x007FFFFFU;

// The scale of an FP8 key, or of a scale block of a token's FP8 values: max(amax, 1e-4) / 448, for the largest
// magnitude_bits among them.
KVSIEVE_HOST_DEVICE float key_scale(std::uint32_t amax_bits, ScaleRounding rounding) {
  constexpr std::uint32_t kQuietNan = 0x7FC00000U;
  const float exact = greater(float_from_bits(amax_bits), kSmallestAmax) / kE4m3Max;
  const float rounded = float_from_bits((magnitude_bits(exact) + kMantissaMask) & kExponentMask);
  const float scale = rounding == ScaleRounding::kNone ? exact : rounded;
  return amax_bits > kExponentMask ? float_from_bits(kQuietNan) : scale;  // devices differ in the NaN that they compute
}

// The E4M3 code of a scaled value. Every NaN gets the code that a GPU's conversion gives it.
KVSIEVE_HOST_DEVICE std::uint8_t e4m3_code(float scaled) {
  return magnitude_bits(scaled) > kExponentMask ? 0x7F : float_to_e4m3(scaled);
}

// The scale of a scale block of FP4 values: max(amax, 1e-4) / 6, rounded up to a power of two. One that holds a NaN or
// an infinity gets the NaN byte and codes of zero.
class Fp4Scale {
 public:
  // 6 is 1.5 * 2^2, so the scale's exponent is amax's less 2, and one more if its mantissa is above 1.5.
  KVSIEVE_HOST_DEVICE explicit Fp4Scale(std::uint32_t amax_bits, float smallest_amax = kSmallestAmax)
      : exponent_(((greater(amax_bits, magnitude_bits(smallest_amax)) + kMantissaMask / 2) >> 23) - 2),
        is_finite_(amax_bits < kExponentMask) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_finite() const { return is_finite_; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t byte() const { return is_finite_ ? exponent_ : 0xFF; }

  // Of a finite scale.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float reciprocal() const { return float_from_bits((254 - exponent_) << 23); }

  // The byte of two neighbouring values.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t encode(float even, float odd) const {
    const float scaled[] = {even * reciprocal(), odd * reciprocal()};
    return is_finite_ ? pack_e2m1<2>(scaled) : 0;
  }

 private:
  std::uint32_t exponent_;
  bool is_finite_;
};

}  // namespace kvsieve
