// Division by a number that the host knows. On a GPU it takes three instructions in place of twenty.
#pragma once

#include <bit>
#include <cstdint>

#include "base/portability.h"

namespace kvsieve {

// Stands in for a positive int. Dividends are 0 .. 2^31 - 1.
class Divisor {
 public:
  Divisor() = default;
  // NOLINTNEXTLINE(google-explicit-constructor, misc-explicit-constructor)
  constexpr Divisor(int value) : value_(value) {
    if (value < 2) return;
    shift_ = std::bit_width(static_cast<std::uint32_t>(value - 1));
    multiplier_ = static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value + 1);
  }

  // NOLINTNEXTLINE(google-explicit-constructor, misc-explicit-constructor)
  KVSIEVE_HOST_DEVICE constexpr operator int() const { return value_; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int quotient(int dividend) const {
    const auto bits = static_cast<std::uint32_t>(dividend);
    return static_cast<int>((static_cast<std::uint32_t>(std::uint64_t{bits} * multiplier_ >> 32) + bits) >> shift_);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int remainder(int dividend) const { return dividend - quotient(dividend) * value_; }

 private:
  int value_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 0;  // the reciprocal, less its leading bit
};

}  // namespace kvsieve
