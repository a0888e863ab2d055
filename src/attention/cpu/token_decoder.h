// Turns a query or a key into floats. It is compiled for each SIMD level, as lane_attender.h describes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "attention/cpu/key_source.h"
#include "formats/token_formats.h"

namespace kvsieve::cpu {

template <class Level>
class TokenDecoder {
 public:
  // Writes as many values as QueryOf<Format> has. A token without rope values gets zeros for them.
  template <class Format>
  KVSIEVE_TARGET static void decode(const Token& token, DType dtype, float* values) {
    if constexpr (Format::kIsPacked) {
      const auto* const codes = static_cast<const std::uint8_t*>(token.values);
      const auto* const scales = static_cast<const std::uint8_t*>(token.rest);
      for (int first = 0; first < Format::kCodes; first += Format::kValuesPerScale) {
        from_codes<Format::kValuesPerScale>(typename Format::Code{}, codes + first * Format::Code::kBits / 8,
                                            Format::scale_of(scales, first), values + first);
      }
    }
    from_halves(halves(token.values) + Format::kCodeBytes / 2, dtype, Format::kLatentValues - Format::kCodes,
                values + Format::kCodes);
    float* const rope = values + Format::kLatentValues;
    if (Format::kHasRope && token.rest != nullptr)
      return from_halves(halves(token.rest) + Format::kScaleBytes / 2, dtype, Format::kRopeValues, rope);
    std::fill_n(rope, QueryOf<Format>::kRopeValues, 0.0F);
  }

  // A vector of 16-bit values, or of E4M3 ones and one scale.
  template <int kCount>
  KVSIEVE_TARGET static void decode_plain(const void* vector, DType dtype, bool is_fp8, float scale, float* values) {
    if (!is_fp8) return from_halves(halves(vector), dtype, kCount, values);
    from_codes<kCount>(E4m3{}, static_cast<const std::uint8_t*>(vector), scale, values);
  }

 private:
  static const std::uint16_t* halves(const void* vector) { return static_cast<const std::uint16_t*>(vector); }

  using Vector = typename Level::Vector;
  static constexpr int kLanes = sizeof(Vector) / sizeof(float);

  KVSIEVE_TARGET static void store(float* lanes, Vector vector) { std::memcpy(lanes, &vector, sizeof(vector)); }

  KVSIEVE_TARGET static void from_halves(const std::uint16_t* bits, DType dtype, int count, float* values) {
    if (dtype == DType::kFloat16) {
#pragma GCC unroll 4
      for (int i = 0; i < count; i += kLanes) store(values + i, Level::from_half(bits + i));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < count; i += kLanes) store(values + i, Level::from_bfloat16(bits + i));
    }
  }

  // An E4M3 code, moved into a float16's place, means 1/256 as much. Only the NaN code carries into the exponent's top
  // bit when one is added, and that bit makes it a NaN again.
  template <int kCount>
  KVSIEVE_TARGET static void from_codes(E4m3 /*code*/, const std::uint8_t* codes, float scale, float* values) {
    alignas(64) std::uint16_t halves[kCount];
    for (int i = 0; i < kCount; ++i) {
      const auto size = static_cast<std::uint16_t>((codes[i] & 0x7F) << 7);
      halves[i] = static_cast<std::uint16_t>((codes[i] & 0x80) << 8 | size | ((size + 0x80) & 0x4000));
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; i += kLanes) store(values + i, Level::from_half(halves + i) * 256.0F * scale);
  }

  template <int kCount>
  KVSIEVE_TARGET static void from_codes(E2m1 /*code*/, const std::uint8_t* codes, float scale, float* values) {
    for (int i = 0; i < kCount; i += 8) {
      const auto word = load_as<std::uint32_t>(codes + i / 2);
      for (int j = 0; j < 8; ++j) values[i + j] = e2m1_to_float(word >> 4 * j) * scale;
    }
  }
};

}  // namespace kvsieve::cpu
