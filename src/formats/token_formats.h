// How attention's caches hold a token. docs/attention.md describes the bytes.
#pragma once

#include <cstdint>

#include "kvsieve/limits.h"

namespace kvsieve {

enum class TokenFormat : std::uint8_t {
  kHalves,  // float16 or bfloat16 values
  kV32,     // DeepSeek-V3.2's FP8
  kV4,      // DeepSeek-V4's FP8
};

// E4M3 latent values, a float32 scale for each group of them, and bfloat16 rope values, in this order.
struct V32Token {
  static constexpr int kValuesPerScale = 128;
  static constexpr int kScalesOffset = kLatentDim;
  static constexpr int kRopeOffset = kScalesOffset + 4 * (kLatentDim / kValuesPerScale);
  static constexpr int kBytes = kRopeOffset + 2 * kRopeDim;
};

// E4M3 values and then bfloat16 ones, kLatentDim in all. A page holds all of its tokens' values, and then for each
// token a UE8M0 scale for each group of E4M3 values and a byte of padding.
struct V4Token {
  static constexpr int kValuesPerScale = 64;
  static constexpr int kFp8Values = kLatentDim - kRopeDim;
  static constexpr int kValueBytes = kFp8Values + 2 * kRopeDim;
  static constexpr int kScaleBytes = 8;
  static constexpr int kBytes = kValueBytes + kScaleBytes;
};

}  // namespace kvsieve
