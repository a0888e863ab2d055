// Turns a query or a key into floats. It is compiled for each SIMD level, as lane_attender.h describes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "attention/cpu/key_source.h"
#include "formats/fp4.h"
#include "formats/token_formats.h"

namespace kvsieve::cpu {

template <class Level>
class TokenDecoder {
 public:
  // Writes kLatentDim + kRopeDim values. A token without rope values gets zeros for them.
  KVSIEVE_TARGET static void decode(const Token& token, TokenFormat format, DType dtype, float* values) {
    const auto* const codes = reinterpret_cast<const std::uint8_t*>(token.values);
    const auto* const scales = reinterpret_cast<const std::uint8_t*>(token.rest);
    const std::uint16_t* rope = nullptr;
    switch (format) {
      case TokenFormat::kHalves:
        from_halves(token.values, dtype, kLatentDim, values);
        rope = token.rest;
        break;
      case TokenFormat::kV32:
        for (int first = 0; first < kLatentDim; first += V32Token::kValuesPerScale) {
          float scale = 0;
          std::memcpy(&scale, scales + first / V32Token::kValuesPerScale * sizeof scale, sizeof scale);
          from_e4m3<V32Token::kValuesPerScale>(codes + first, scale, values + first);
        }
        rope = token.rest + (V32Token::kRopeOffset - V32Token::kScalesOffset) / 2;
        break;
      case TokenFormat::kV4:
        for (int first = 0; first < V4Token::kFp8Values; first += V4Token::kValuesPerScale) {
          const float scale = ue8m0_to_float(scales[first / V4Token::kValuesPerScale]);
          from_e4m3<V4Token::kValuesPerScale>(codes + first, scale, values + first);
        }
        from_halves(token.values + V4Token::kFp8Values / 2, dtype, kRopeDim, values + V4Token::kFp8Values);
        break;
    }
    if (rope != nullptr) return from_halves(rope, dtype, kRopeDim, values + kLatentDim);
    std::fill_n(values + kLatentDim, kRopeDim, 0.0F);
  }

 private:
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
  KVSIEVE_TARGET static void from_e4m3(const std::uint8_t* codes, float scale, float* values) {
    alignas(64) std::uint16_t halves[kCount];
    for (int i = 0; i < kCount; ++i) {
      const auto size = static_cast<std::uint16_t>((codes[i] & 0x7F) << 7);
      halves[i] = static_cast<std::uint16_t>((codes[i] & 0x80) << 8 | size | ((size + 0x80) & 0x4000));
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; i += kLanes) store(values + i, Level::from_half(halves + i) * 256.0F * scale);
  }
};

}  // namespace kvsieve::cpu
