// What a format of attention's tokens is: its codes, its scales and its sizes, and what follows from them.
#pragma once

#include "formats/codes.h"
#include "kvsieve/limits.h"

namespace kvsieve {

// Attention's sums and its workspace have room for so many, whatever the format.
inline constexpr int kMaxLatentValues = 512;

struct TokenSizes {
  int latent_values = kLatentDim;
  int rope_values = 0;  // beside the latent ones
  int codes = 0;        // the first so many latent values. All other values have 16 bits.
  int values_per_scale = 128;
  int scale_bytes = 0;         // with their padding, which is stored as zeros
  bool rest_is_apart = false;  // in a packed cache, a page then has the values of all its tokens first
  int page_multiple = 1;       // in bytes, of the page stride of a new cache
};

// A token has two parts. Its values are the latent ones, and the rest is its scales and then its rope values.
template <class Code, class Scale, TokenSizes kSizes>
struct TokenRecord : ScaledCodes<Code, Scale, kSizes.codes, kSizes.values_per_scale> {
  static constexpr int kLatentValues = kSizes.latent_values;
  static constexpr int kRopeValues = kSizes.rope_values;
  static constexpr int kValues = kLatentValues + kRopeValues;
  static constexpr bool kHasRope = kRopeValues > 0;
  static constexpr bool kIsPacked = kSizes.codes > 0;
  static constexpr bool kEndsPlain = kIsPacked && kSizes.codes < kLatentValues;
  static constexpr bool kRestIsApart = kSizes.rest_is_apart;
  static constexpr int kPageMultiple = kSizes.page_multiple;

  static constexpr int kScaleBytes = kSizes.scale_bytes;
  static constexpr int kValueBytes = TokenRecord::kCodeBytes + 2 * (kLatentValues - kSizes.codes);
  static constexpr int kRestBytes = kScaleBytes + 2 * kRopeValues;
  static constexpr int kBytes = kValueBytes + kRestBytes;
  static constexpr int kWidth = kIsPacked ? kBytes : kLatentValues;  // a cache's last dimension, which tells its format
  static constexpr int kAdjacentBytes = kRestIsApart ? kValueBytes : kBytes;  // from the first value on

  // The 16-bit values that follow the codes, or the rope values, and where they start if the rest follows the values.
  static constexpr int kPlainValues = kHasRope ? kRopeValues : kLatentValues - kSizes.codes;
  static constexpr int kPlainByte = kHasRope ? kValueBytes + kScaleBytes : TokenRecord::kCodeBytes;

  static_assert(kLatentValues == 128 || kLatentValues == 256 || kLatentValues == kMaxLatentValues,
                "four warps take 32 values each, or segments of 64");
  static_assert(kScaleBytes >= TokenRecord::kUsedScaleBytes);
  static_assert(kAdjacentBytes % 16 == 0 && kPlainByte % 16 == 0 && kScaleBytes % 8 == 0, "a GPU moves whole words");
  static_assert(!(kIsPacked && kHasRope && (kEndsPlain || kRestIsApart)), "the 16-bit values are all at kPlainByte");
};

// Tokens in float16 or bfloat16. A call may leave the rope values out.
template <int kLatentValues, int kRopeValues = kRopeDim>
struct HalfRecord
    : TokenRecord<Absent, Absent,
                  TokenSizes{.latent_values = kLatentValues, .rope_values = kRopeValues, .rest_is_apart = true}> {};

// The queries that go with a format. If it has no rope values, theirs read as zeros.
template <class Format>
using QueryOf = HalfRecord<Format::kLatentValues, Format::kHasRope ? Format::kRopeValues : kRopeDim>;

template <class Format>
concept PackedToken = Format::kIsPacked;

// Its scale blocks are too small to scale the tensor cores' products, but each code times its scale is exact in
// bfloat16. A GPU widens such tokens as it loads them, so that one call may read several of these formats.
template <class Format>
concept WidenedToken = PackedToken<Format> && Format::kValuesPerScale < 64;

}  // namespace kvsieve
