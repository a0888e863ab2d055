// FP4's two formats. E2M1: bit 3 is the sign, and codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6. UE8M0: a byte e
// means 2^(e - 127), but 255 is NaN.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#include "common/portability.h"

namespace kvsieve {

inline constexpr float kE2m1Max = 6.0F;

// Without a table, so that a loop over it vectorises.
constexpr float e2m1_to_float(std::uint32_t code) {
  constexpr auto kHalf = std::bit_cast<std::uint32_t>(0.5F);
  const std::uint32_t size = code & 7U;
  const std::uint32_t magnitude = (size > 0 ? kHalf : 0) + (size > 1 ? size << 22 : 0);
  return std::bit_cast<float>(magnitude | (code & 8U) << 28);
}

// Rounds to nearest, ties to even, and keeps the sign of a zero. Values past +-6 saturate. Not for NaN.
KVSIEVE_HOST_DEVICE std::uint32_t float_to_e2m1(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  const float size = value < 0 ? -value : value;
  const int code = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) +
                   (size >= 3.5F) + (size > 5.0F);
  return (bits >> 28 & 8U) | code;
}

constexpr float ue8m0_to_float(std::uint8_t byte) {
  if (byte == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return byte == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{byte} << 23);
}

}  // namespace kvsieve
