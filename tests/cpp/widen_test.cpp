// The portable back end's E4M3 conversion, which is plain integer code and so runs on the host.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "formats/fp8.h"
#include "formats/widen.cuh"

namespace kvsieve::portable {
namespace {

float half_at(std::uint32_t pair, int index) { return half_to_float(static_cast<std::uint16_t>(pair >> (16 * index))); }

TEST(Widen, EveryByteIsExactOrFlaggedInEveryPlace) {
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    const float expected = e4m3_to_float(static_cast<std::uint8_t>(byte));
    for (int place = 0; place < 4; ++place) {
      const std::uint32_t word = (0xfefefefeU & ~(0xffU << (8 * place))) | (byte << (8 * place));
      EXPECT_EQ(has_nan(nan_flags(word)), std::isnan(expected)) << byte;
      if (place % 2 == 1) {
        const float kept = 256 * half_at(widen_odd_bytes_or_nan(word), place / 2);
        EXPECT_TRUE(std::isnan(expected) ? std::isnan(kept) : kept == expected) << byte;
      }
      if (std::isnan(expected)) continue;
      const std::uint32_t pair = place % 2 == 0 ? widen_even_bytes(word) : widen_odd_bytes(word);
      EXPECT_EQ(256 * half_at(pair, place / 2), expected) << byte;
    }
  }
}

}  // namespace
}  // namespace kvsieve::portable
