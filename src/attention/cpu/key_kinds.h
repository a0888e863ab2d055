// What LaneAttender needs to know of its keys. It is compiled for each SIMD level, as lane_attender.h describes.
//
//   kDim, kOutDim     the values that a logit multiplies, and those that a result sums
//   kFirstOut         where the latter start in a decoded key
//   kBytes            the most that a key takes in memory
//   decode_query(token, dtype, values), decode(block, key, dtype, values), prefetch(block, key, prefetcher)
#pragma once

#include <type_traits>

#include "attention/cpu/token_decoder.h"

namespace kvsieve::cpu {

template <class Format, class Query>
concept KeyFor = std::is_same_v<QueryOf<Format>, Query>;

// MLA's, in any format of Query's dimensions.
template <class Level, class Query>
struct LatentKeys {
  static constexpr int kDim = Query::kValues;
  static constexpr int kOutDim = Query::kLatentValues;
  static constexpr int kFirstOut = 0;
  static constexpr int kBytes = Query::kBytes;

  static void decode_query(const Token& token, DType dtype, float* values) {
    TokenDecoder<Level>::template decode<Query>(token, dtype, values);
  }

  static void decode(const KeyBlock& block, int key, DType dtype, float* values) {
    TokenFormats::with(block.formats[key], [&]<KeyFor<Query> Format>(Format) {
      TokenDecoder<Level>::template decode<Format>(block.tokens[key], dtype, values);
    });
  }

  static void prefetch(const KeyBlock& block, int key, auto& prefetcher) {
    const Token& token = block.tokens[key];
    TokenFormats::with(block.formats[key], [&]<KeyFor<Query> Format>(Format) {
      prefetcher.add(token.values, Format::kAdjacentBytes);
      if (Format::kRestIsApart && token.rest != nullptr) prefetcher.add(token.rest, Format::kRestBytes);
    });
  }
};

// Grouped-query attention's, each with a value of its own.
template <class Level, int kHeadDim>
struct HeadKeys {
  static constexpr int kDim = kHeadDim;
  static constexpr int kOutDim = kHeadDim;
  static constexpr int kFirstOut = round_up(kHeadDim, kBlockKeys);
  static constexpr int kBytes = 4 * kHeadDim;

  static void decode_query(const Token& token, DType dtype, float* values) {
    TokenDecoder<Level>::template decode_plain<kDim>(token.values, dtype, false, 1.0F, values);
  }

  static void decode(const KeyBlock& block, int key, DType dtype, float* values) {
    const auto [is_fp8, key_scale, value_scale] = block.heads;
    const Token& token = block.tokens[key];
    TokenDecoder<Level>::template decode_plain<kDim>(token.values, dtype, is_fp8, key_scale, values);
    TokenDecoder<Level>::template decode_plain<kDim>(token.rest, dtype, is_fp8, value_scale, values + kFirstOut);
  }

  static void prefetch(const KeyBlock& block, int key, auto& prefetcher) {
    for (const void* vector : {block.tokens[key].values, block.tokens[key].rest}) {
      prefetcher.add(vector, block.heads.is_fp8 ? kDim : 2 * kDim);
    }
  }
};

}  // namespace kvsieve::cpu
