// The decoder's bfloat16 words, on any processor. The levels that have float32 words are covered through the calls.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

#define KVSIEVE_TARGET
#include "indexer/cpu/decoder.h"

namespace kvsieve::cpu {
namespace {

template <int kPerWord>
struct Level {
  static constexpr int kValuesPerWord = kPerWord;
  static void decode(const std::uint8_t* /*bytes*/, int /*count*/, float* /*words*/) {}
};

TEST(CpuDecoder, PairsOfBfloat16HoldFp4AndFnuzValuesExactly) {
  constexpr int kDim = Fp4Key::kDim;
  const std::array<std::uint8_t, 4> scales{79, 127, 130, 175};
  std::array<std::uint8_t, kDim> bytes{};
  std::iota(bytes.begin(), bytes.end(), 0x81);
  for (const KeyFormat format : {KeyFormats::kId<Fp4Key>, KeyFormats::kId<Fp8FnuzKey>}) {
    std::array<float, kDim> floats{};
    std::array<float, kDim / 2> pairs{};
    Decoder<Level<1>, kDim>::decode(format, bytes.data(), kChunkBytes, scales.data(), floats.data());
    Decoder<Level<2>, kDim>::decode(format, bytes.data(), kChunkBytes, scales.data(), pairs.data());
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      const auto word = std::bit_cast<std::uint32_t>(pairs[i]);
      EXPECT_EQ(bfloat16_to_float(word & 0xFFFFU), floats[i]);
      EXPECT_EQ(bfloat16_to_float(word >> 16), floats[pairs.size() + i]);
    }
  }
}

}  // namespace
}  // namespace kvsieve::cpu
