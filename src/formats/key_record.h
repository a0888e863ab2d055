// What a key format is: its codes, its scales and its dimension, and what follows from them.
#pragma once

#include <type_traits>

#include "formats/codes.h"

namespace kvsieve {

// The size of a key's scales in a PagedCache.
inline constexpr int kScaleBytes = 4;

template <class Code, class Scale, int kDimension, int kScaleBlock = kDimension>
struct KeyRecord : ScaledCodes<Code, Scale, kDimension, kScaleBlock> {
  static constexpr int kDim = kDimension;
  static constexpr int kValueBytes = KeyRecord::kCodeBytes;
  static constexpr int kBytes = kValueBytes + KeyRecord::kUsedScaleBytes;
  static constexpr bool kHasNibbles = Code::kBits == 4;
  static constexpr bool kHasBlockScales = kScaleBlock < kDim;  // then queries have them too, and not in their weights
  static constexpr bool kIsStored = true;                      // the store calls write it, and a cache's width tells it

  static_assert(kDim == 128 || kDim == 256, "a warp stores whole runs of 128, and a query must fit shared memory");
  static_assert(kHasBlockScales ? kHasNibbles && std::is_same_v<Scale, Ue8m0Scale> && kScaleBlock == kFp4ValuesPerScale
                                : (std::is_same_v<Code, E4m3> || std::is_same_v<Code, E4m3Fnuz>) &&
                                      std::is_same_v<Scale, Float32Scale>,
                "the scorers and the preparation know no other codes and scales");
  static_assert(KeyRecord::kUsedScaleBytes == kScaleBytes, "PagedCache has one word of scales for each key");
};

template <class Format>
concept StoredKey = Format::kIsStored;

}  // namespace kvsieve
