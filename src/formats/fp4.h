// FP4's two formats. E2M1: bit 3 is the sign, and codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6. UE8M0: a byte e
// means 2^(e - 127), but 255 is NaN.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/portability.h"

namespace kvsieve {

inline constexpr float kE2m1Max = 6.0F;
inline constexpr int kFp4ValuesPerScale = 32;  // with UE8M0 scales

// Without a table, so that a loop over it vectorises.
constexpr float e2m1_to_float(std::uint32_t code) {
  constexpr auto kHalf = std::bit_cast<std::uint32_t>(0.5F);
  const std::uint32_t size = code & 7U;
  const std::uint32_t magnitude = (size > 0 ? kHalf : 0) + (size > 1 ? size << 22 : 0);
  return std::bit_cast<float>(magnitude | (code & 8U) << 28);
}

// The codes of up to eight values within +-6, the first in the lowest nibble. Rounds to nearest, ties to even, and
// keeps the sign of a zero.
template <int kCount>
KVSIEVE_HOST_DEVICE std::uint32_t pack_e2m1(const float* values) {
  // A size's code is the least of three lines, rounded. Floats from 2^23 lie 1 apart, so the additions round.
  constexpr float kWhole = 0x1p23F;
  std::uint32_t sizes = 0;
  std::uint32_t signs = 0;
  KVSIEVE_UNROLL
  for (int i = kCount - 1; i >= 0; --i) {
    const float size = std::fabs(values[i]);
    const auto below_two = std::bit_cast<std::uint32_t>(size * 2 + kWhole);
    const auto below_four = std::bit_cast<std::uint32_t>(size + (kWhole + 2));
    const auto from_four = std::bit_cast<std::uint32_t>(size * 0.5F + (kWhole + 4));
    sizes += (lesser(lesser(below_two, below_four), from_four) - std::bit_cast<std::uint32_t>(kWhole)) << (4 * i);
    signs = signs << 4 | std::bit_cast<std::uint32_t>(values[i]) >> 28;
  }
  return sizes | (signs & 0x88888888U);
}

// The same for one value, which saturates past +-6. Not for NaN.
KVSIEVE_HOST_DEVICE std::uint32_t float_to_e2m1(float value) {
  const float bounded = lesser(greater(value, -kE2m1Max), float{kE2m1Max});
  return pack_e2m1<1>(&bounded);
}

constexpr float ue8m0_to_float(std::uint8_t byte) {
  if (byte == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return byte == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{byte} << 23);
}

}  // namespace kvsieve
