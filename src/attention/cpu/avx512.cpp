// Attention with AVX-512 multiply-adds.
#ifdef __x86_64__

#include "cpu/x86_intrinsics.h"

#define KVSIEVE_TARGET __attribute__((target("avx512f,avx512bw,fma")))
#include "attention/cpu/lane_attender.h"

namespace kvsieve::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kVectorsAtOnce = 1;
  static constexpr int kLinesAtOnce = 12;

  KVSIEVE_TARGET static Vector from_half(const std::uint16_t* bits) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bits)));
  }

  KVSIEVE_TARGET static Vector from_bfloat16(const std::uint16_t* bits) {
    const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bits)));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
  }

  KVSIEVE_TARGET static Vector multiply_add(Vector lanes, float value, Vector sums) {
    return _mm512_fmadd_ps(lanes, _mm512_set1_ps(value), sums);
  }
};

}  // namespace

std::unique_ptr<Attender> make_avx512_attender(const QueryParams& params, const KeySource& source,
                                               const QueryTile& tile) {
  return make_lane_attender<Avx512>(params, source, tile);
}

}  // namespace kvsieve::cpu

#endif
