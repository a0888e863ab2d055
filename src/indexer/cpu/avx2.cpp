// Scoring with AVX2 multiply-adds.
#ifdef __x86_64__

#include "cpu/x86_intrinsics.h"

#define KVSIEVE_TARGET __attribute__((target("avx2,fma,f16c")))
#include "indexer/cpu/tiled_scorer.h"

namespace kvsieve::cpu {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kKeysAtOnce = 6;
  static constexpr int kValuesPerWord = 1;
  static constexpr float kDecodedScale = 0x1p-8F;

  // Sign-extended and shifted left by 7, a byte is the float16 of its value / 256, subnormals included, but for a copy
  // of the sign in the exponent's top bit. Adding 0x80 flips that bit for NaN alone, so the xor sets it for NaN alone.
  KVSIEVE_TARGET static void decode(const std::uint8_t* bytes, int count, float* words) {
    for (int i = 0; i < count; i += 16) {
      const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + i));
      const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(packed), 7);
      const __m256i flipped = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
      const __m256i halves = shifted ^ (flipped & _mm256_set1_epi16(0x4000));
      _mm256_store_ps(words + i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
      _mm256_store_ps(words + i + 8, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
    }
  }

  KVSIEVE_TARGET static Vector dot(Vector sums, Vector query, float word) {
    return _mm256_fmadd_ps(query, _mm256_set1_ps(word), sums);
  }

  KVSIEVE_TARGET static float sum_lanes(Vector lanes) {
    const __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }
};

}  // namespace

std::unique_ptr<RowScorer> make_avx2_scorer(const IndexerParams& params, int row) {
  return make_tiled_scorer<Avx2>(params, row);
}

}  // namespace kvsieve::cpu

#endif
