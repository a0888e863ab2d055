// Scoring with AVX-512 multiply-adds.
#ifdef __x86_64__

#include "cpu/x86_intrinsics.h"

#define KVSIEVE_TARGET __attribute__((target("avx512f,avx512bw,fma")))
#include "indexer/cpu/tiled_scorer.h"

namespace kvsieve::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kKeysAtOnce = 12;
  static constexpr int kValuesPerWord = 1;
  static constexpr float kDecodedScale = 0x1p-8F;

  // By way of float16, as avx2.cpp explains.
  KVSIEVE_TARGET static void decode(const std::uint8_t* bytes, int count, float* words) {
    for (int i = 0; i < count; i += 32) {
      const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + i));
      const __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(packed), 7);
      const __m512i flipped = _mm512_add_epi16(shifted, _mm512_set1_epi16(0x80));
      const __m512i halves = shifted ^ (flipped & _mm512_set1_epi16(0x4000));
      _mm512_store_ps(words + i, _mm512_cvtph_ps(_mm512_castsi512_si256(halves)));
      _mm512_store_ps(words + i + 16, _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)));
    }
  }

  KVSIEVE_TARGET static Vector dot(Vector sums, Vector query, float word) {
    return _mm512_fmadd_ps(query, _mm512_set1_ps(word), sums);
  }

  KVSIEVE_TARGET static float sum_lanes(Vector lanes) { return _mm512_reduce_add_ps(lanes); }
};

}  // namespace

std::unique_ptr<RowScorer> make_avx512_scorer(const IndexerParams& params, int row) {
  return make_tiled_scorer<Avx512>(params, row);
}

}  // namespace kvsieve::cpu

#endif
