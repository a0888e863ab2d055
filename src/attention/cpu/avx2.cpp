// Attention with AVX2 multiply-adds.
#ifdef __x86_64__

#include "cpu/x86_intrinsics.h"

#define KVSIEVE_TARGET __attribute__((target("avx2,fma,f16c")))
#include "attention/cpu/lane_attender.h"

namespace kvsieve::cpu {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kVectorsAtOnce = 2;
  static constexpr int kLinesAtOnce = 6;

  KVSIEVE_TARGET static Vector from_half(const std::uint16_t* bits) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits)));
  }

  KVSIEVE_TARGET static Vector from_bfloat16(const std::uint16_t* bits) {
    const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits)));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
  }

  KVSIEVE_TARGET static Vector multiply_add(Vector lanes, float value, Vector sums) {
    return _mm256_fmadd_ps(lanes, _mm256_set1_ps(value), sums);
  }
};

}  // namespace

std::unique_ptr<Attender> make_avx2_attender(const QueryParams& params, const KeySource& source,
                                             const QueryTile& tile) {
  return make_lane_attender<Avx2>(params, source, tile);
}

}  // namespace kvsieve::cpu

#endif
