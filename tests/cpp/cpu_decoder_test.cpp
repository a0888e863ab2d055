// What the calls may not reach in the CPU's decoders: bfloat16 words on any processor, and dimensions that no list has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>

#include "formats/quantise_cpu.h"

#define KVSIEVE_TARGET
#include "attention/cpu/token_decoder.h"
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

// Whole numbers that E4M3 holds exactly, with a scale of 1 for each 128.
std::array<float, 256> exact_values() {
  std::array<float, 256> values{};
  for (int i = 0; i < 256; ++i) values[i] = i % 128 == 0 ? kE4m3Max : static_cast<float>(i % 31 - 15);
  return values;
}

struct FloatLevel {
  using Vector [[gnu::vector_size(4)]] = float;
  static constexpr int kValuesPerWord = 1;
  static void decode(const std::uint8_t* bytes, int count, float* words) {
    std::transform(bytes, bytes + count, words, e4m3_to_float);
  }
  static Vector from_half(const std::uint16_t* bits) { return Vector{half_to_float(*bits)}; }
  static Vector from_bfloat16(const std::uint16_t* bits) { return Vector{bfloat16_to_float(*bits)}; }
};

TEST(CpuDecoder, ReadsAPreshuffledKeyOf256Values) {
  using Key = KeyRecord<E4m3, Float32Scale, 256>;
  constexpr int kStride = 16 * kChunkBytes;
  std::array<std::uint8_t, std::size_t{16} * Key::kValueBytes> codes{};
  std::array<std::uint8_t, kScaleBytes> scale{};
  store_codes<Key>(exact_values().data(), ScaleRounding::kNone, {codes.data(), scale.data(), kStride});
  std::array<float, Key::kDim> values{};
  Decoder<FloatLevel, Key::kDim>::decode(KeyFormats::kId<Fp8Key>, codes.data(), kStride, nullptr, values.data());
  EXPECT_EQ(values, exact_values());
}

TEST(CpuDecoder, ReadsATokenOf256LatentValues) {
  constexpr TokenSizes kSizes{.latent_values = 256, .rope_values = 64, .codes = 256, .scale_bytes = 16};
  using Format = TokenRecord<E4m3, Float32Scale, kSizes>;
  std::array<std::uint16_t, Format::kBytes / 2> token{};
  token.back() = float_to_bfloat16(3);
  auto* const bytes = reinterpret_cast<std::uint8_t*>(token.data());
  store_codes<Format>(exact_values().data(), ScaleRounding::kNone, {bytes, bytes + Format::kValueBytes});
  std::array<float, Format::kValues> values{};
  TokenDecoder<FloatLevel>::decode<Format>({token.data(), &token[Format::kValueBytes / 2]}, DType::kBFloat16,
                                           values.data());
  EXPECT_TRUE(std::ranges::equal(std::span(values).first(256), exact_values()));
  EXPECT_EQ(values.back(), 3);
}

}  // namespace
}  // namespace kvsieve::cpu
