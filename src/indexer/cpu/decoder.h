// Turns a key or a query head of any format and layout into a SIMD level's words. Part of tiled_scorer.h, which says
// what a level supplies.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "formats/fp4.h"
#include "formats/fp8.h"
#include "formats/paged_cache.h"

namespace kvsieve::cpu {

template <class Level, int kDim>
class Decoder {
 public:
  static constexpr int kWords = kDim / Level::kValuesPerWord;

  // The factor in the words that decode() writes.
  static float scale_of(KeyFormat format) { return holds<E4m3>(format) ? Level::kDecodedScale : 1.0F; }

  // The chunks of `values` lie `chunk_stride` apart. Only FP4 reads `block_scales`, and multiplies them in.
  KVSIEVE_TARGET static void decode(KeyFormat format, const std::uint8_t* values, int chunk_stride,
                                    const void* block_scales, float* words) {
    alignas(64) std::uint8_t adjacent[kDim];
    if (chunk_stride != kChunkBytes) {
      for (std::ptrdiff_t chunk = 0; chunk < kDim / kChunkBytes; ++chunk) {
        std::memcpy(adjacent + chunk * kChunkBytes, values + chunk * chunk_stride, kChunkBytes);
      }
      values = adjacent;
    }
    if (holds<E4m3>(format)) return Level::decode(values, kDim, words);

    alignas(64) float floats[kDim];
    if (holds<E2m1>(format)) {
      decode_fp4(values, static_cast<const std::uint8_t*>(block_scales), floats);
    } else {
      for (int i = 0; i < kDim; ++i) floats[i] = kFnuzValues[values[i]];
    }
    pack(floats, words);
  }

  // Its words have no factor. An infinity becomes NaN.
  KVSIEVE_TARGET static void decode_bfloat16(const std::uint8_t* values, float* words) {
    std::uint16_t halves[kDim];
    std::memcpy(halves, values, sizeof(halves));
    alignas(64) float floats[kDim];
    for (int i = 0; i < kDim; ++i) {
      const std::uint32_t bits = halves[i];
      floats[i] = std::bit_cast<float>(((bits & 0x7F80U) == 0x7F80U ? 0x7FC0U : bits) << 16);
    }
    pack(floats, words);
  }

 private:
  static constexpr int kHalf = kDim / 2;
  static constexpr int kScaleBlockBytes = kFp4ValuesPerScale / 2;
  static constexpr auto kFnuzValues = byte_values(e4m3fnuz_to_float);

  // Even values go to the first half and odd ones to the second, so that no lanes are interleaved.
  KVSIEVE_TARGET static void decode_fp4(const std::uint8_t* values, const std::uint8_t* block_scales, float* floats) {
    std::uint32_t pairs[kHalf];
    for (int i = 0; i < kHalf; ++i) pairs[i] = values[i];
    for (int scale_block = 0; scale_block < kScaleBytes; ++scale_block) {
      const float scale = ue8m0_to_float(block_scales[scale_block]);
#pragma GCC unroll 1  // GCC vectorises the loop, but not its unrolled body
      for (int i = scale_block * kScaleBlockBytes; i < (scale_block + 1) * kScaleBlockBytes; ++i) {
        floats[i] = scale * e2m1_to_float(pairs[i]);
        floats[kHalf + i] = scale * e2m1_to_float(pairs[i] >> 4);
      }
    }
  }

  // A word is one float32, or two bfloat16 values, which have bits enough for every format.
  KVSIEVE_TARGET static void pack(const float* floats, float* words) {
    for (int i = 0; i < kWords; ++i) {
      auto word = std::bit_cast<std::uint32_t>(floats[i]);
      if constexpr (kWords == kHalf) word = word >> 16 | (std::bit_cast<std::uint32_t>(floats[kHalf + i]) & ~0xFFFFU);
      words[i] = std::bit_cast<float>(word);
    }
  }
};

}  // namespace kvsieve::cpu
