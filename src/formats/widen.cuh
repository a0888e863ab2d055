// E4M3 to float16 with integer instructions, since cards before sm_89 have no conversion.
#pragma once

#include <cstdint>

#include "base/portability.h"

namespace kvsieve::portable {

// Bytes 1 and 3 as two float16 values, each exactly 2^-8 times the E4M3 value. NaN comes out finite: see nan_flags.
KVSIEVE_HOST_DEVICE std::uint32_t widen_odd_bytes(std::uint32_t word) {
  return (word & 0x80008000U) | (word >> 1 & 0x3f803f80U);
}

KVSIEVE_HOST_DEVICE std::uint32_t widen_even_bytes(std::uint32_t word) { return widen_odd_bytes(word << 8); }

// The flags of several words may be joined with `|` before they are tested.
KVSIEVE_HOST_DEVICE std::uint32_t nan_flags(std::uint32_t word) { return (word & 0x7f7f7f7fU) + 0x01010101U; }

// widen_odd_bytes, with NaN kept.
KVSIEVE_HOST_DEVICE std::uint32_t widen_odd_bytes_or_nan(std::uint32_t word) {
  return widen_odd_bytes(word) | (nan_flags(word) >> 1 & 0x40004000U);
}

KVSIEVE_HOST_DEVICE std::uint32_t fnuz_nan_flags(std::uint32_t word) {
  return word & ~((word & 0x7f7f7f7fU) + 0x7f7f7f7fU);
}
KVSIEVE_HOST_DEVICE bool has_nan(std::uint32_t flags) { return (flags & 0x80808080U) != 0; }

}  // namespace kvsieve::portable
