#include "base/divisor.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

namespace kvsieve {
namespace {

TEST(Divisor, AgreesWithDivisionAroundMultiplesAndAtTheEnds) {
  std::vector<int> values{INT32_MAX - 1, INT32_MAX};
  for (int value = 1; value < 300; ++value) values.push_back(value);
  for (int shift = 9; shift < 31; ++shift)
    values.insert(values.end(), {(1 << shift) - 1, 1 << shift, (1 << shift) + 1});
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const int value : values) {
    const Divisor divisor = value;
    std::vector<int> dividends{0, 1, INT32_MAX, INT32_MAX / value * value, INT32_MAX / value * value - 1};
    for (int i = 0; i < 100; ++i) {
      const int multiple = std::uniform_int_distribution(1, INT32_MAX / value)(random) * value;
      dividends.insert(dividends.end(), {multiple - 1, multiple});
    }
    for (const int dividend : dividends) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
      ASSERT_EQ(divisor.remainder(dividend), dividend % value) << dividend << " % " << value;
    }
  }
}

}  // namespace
}  // namespace kvsieve
