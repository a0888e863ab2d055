#include "formats/fp8.h"

#include <gtest/gtest.h>

#include <cmath>

namespace kvsieve {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The textbook value of a finite code with no sign bit.
float value_of(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
}

TEST(Fp8, FnuzHasABiasOf8AndOneNan) {
  for (std::uint8_t code = 1; code <= 0x7F; ++code) {
    EXPECT_EQ(e4m3fnuz_to_float(code), value_of(code, 3, 8));
    EXPECT_EQ(e4m3fnuz_to_float(code | 0x80U), -value_of(code, 3, 8));
  }
  EXPECT_EQ(e4m3fnuz_to_float(0), 0.0F);
  EXPECT_TRUE(std::isnan(e4m3fnuz_to_float(0x80)));
}

TEST(Fp8, EveryByteDecodesAndEncodesBack) {
  for (std::uint8_t code = 0; code < 0x7F; ++code) {
    EXPECT_EQ(e4m3_to_float(code), value_of(code, 3, 7));
    EXPECT_EQ(e4m3_to_float(code | 0x80), -value_of(code, 3, 7));
  }
  EXPECT_TRUE(std::isnan(e4m3_to_float(0x7F)));
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
  for (int byte = 0; byte < 256; ++byte) EXPECT_EQ(float_to_e4m3(e4m3_to_float(static_cast<std::uint8_t>(byte))), byte);
}

TEST(Fp8, RoundsToNearestAndTiesToEven) {
  for (std::uint8_t code = 0; code < 0x7E; ++code) {
    const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_e4m3(middle), code + code % 2);
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, kInfinity)), code + 1);
  }
}

TEST(Fp8, Saturates) {
  for (const float value : {449.0F, 464.0F, 480.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(float_to_e4m3(value), 0x7E);
    EXPECT_EQ(float_to_e4m3(-value), 0xFE);
  }
}

TEST(Fp8, SixteenBitFormatsDecode) {
  for (std::uint16_t code = 0; code < 0x7C00; ++code) {
    ASSERT_EQ(half_to_float(code), value_of(code, 10, 15));
    ASSERT_EQ(half_to_float(code | 0x8000), -value_of(code, 10, 15));
    ASSERT_EQ(bfloat16_to_float(code), value_of(code, 7, 127));
  }
  EXPECT_EQ(half_to_float(0xFC00), -kInfinity);
  EXPECT_TRUE(std::isnan(half_to_float(0x7C01)));
}

}  // namespace
}  // namespace kvsieve
