// Host conversions between float32 and the shorter float formats. E4M3 has no infinities, and 0x7F and 0xFF are NaN.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

namespace kvsieve {

inline constexpr float kE4m3Max = 448.0F;

constexpr float e4m3_to_float(std::uint8_t byte) {
  const std::uint32_t code = byte & 0x7FU;
  float magnitude = std::bit_cast<float>((code << 20) + ((127U - 7U) << 23));
  if (code < 8) magnitude = static_cast<float>(code) * 0x1p-9F;
  if (code == 0x7F) magnitude = std::numeric_limits<float>::quiet_NaN();
  return (byte & 0x80U) != 0 ? -magnitude : magnitude;
}

// AMD's variant: the same bits mean half as much, 0x7F and 0xFF are +-240, and 0x80 is the only NaN.
constexpr float e4m3fnuz_to_float(std::uint8_t byte) {
  if (byte == 0x80) return std::numeric_limits<float>::quiet_NaN();
  if ((byte & 0x7FU) == 0x7F) return byte == 0x7F ? 240.0F : -240.0F;
  return e4m3_to_float(byte) / 2;
}

// What every byte of an 8-bit format means.
constexpr std::array<float, 256> byte_values(float (*to_float)(std::uint8_t)) {
  std::array<float, 256> values{};
  for (std::size_t byte = 0; byte < values.size(); ++byte) values[byte] = to_float(static_cast<std::uint8_t>(byte));
  return values;
}

// Rounds to nearest, ties to even. Values past +-448, infinities included, saturate; NaN stays NaN.
constexpr std::uint8_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 24) & 0x80U;
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return static_cast<std::uint8_t>(sign | 0x7FU);
  if (magnitude < std::bit_cast<std::uint32_t>(0x1p-6F)) {
    // Floats near 2^14 lie 2^-9 apart, as E4M3's subnormals do, so the addition rounds and leaves the code at the end.
    const float rounded = std::bit_cast<float>(magnitude) + 0x1p14F;
    return static_cast<std::uint8_t>(sign | (std::bit_cast<std::uint32_t>(rounded) & 0xFU));
  }
  const std::uint32_t rounded = (magnitude + 0x7FFFFU + ((magnitude >> 20) & 1U)) >> 20;
  return static_cast<std::uint8_t>(sign | std::min(rounded - ((127U - 7U) << 3), 0x7EU));
}

constexpr float half_to_float(std::uint16_t bits) {
  const std::uint32_t code = bits & 0x7FFFU;
  float magnitude = std::bit_cast<float>((code << 13) + ((127U - 15U) << 23));
  if (code < 0x400) magnitude = static_cast<float>(code) * 0x1p-24F;
  if (code >= 0x7C00) magnitude = std::bit_cast<float>((code << 13) | 0x7F800000U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

constexpr float bfloat16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// Rounds to nearest, ties to even, as the next does.
constexpr std::uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  const std::uint32_t rounded = (magnitude + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  std::uint32_t code = std::min(rounded - ((127U - 15U) << 10), 0x7C00U);
  if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Floats above 0.5 lie 2^-24 apart, as float16's subnormals do.
    code = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
  }
  if (magnitude > 0x7F800000U) code = 0x7E00U;
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | code);
}

constexpr std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<std::uint16_t>(is_nan ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

}  // namespace kvsieve
