#include "topk/cpu/scan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "formats/fp8.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvsieve::cpu {
namespace {

namespace scalar {

// Compares into bytes, which a compiler can vectorise. The product then gathers eight of them into its top byte.
void mark_above(const float* scores, int num_masks, float threshold, std::uint64_t* masks) {
  constexpr std::uint64_t kGather =
      std::endian::native == std::endian::little ? 0x0102040810204080 : 0x8040201008040201;
  for (int m = 0; m < num_masks; ++m, scores += kScoresPerMask) {
    std::array<std::uint8_t, kScoresPerMask> passes{};
    for (int i = 0; i < kScoresPerMask; ++i) passes[i] = static_cast<std::uint8_t>(scores[i] > threshold);
    const auto words = std::bit_cast<std::array<std::uint64_t, kScoresPerMask / 8>>(passes);
    std::uint64_t mask = 0;
    for (std::size_t i = 0; i < words.size(); ++i) mask |= (words[i] * kGather >> 56) << (8 * i);
    masks[m] = mask;
  }
}

void widen_float16(const std::uint16_t* bits, int count, float* scores) {
  std::transform(bits, bits + count, scores, half_to_float);
}

void widen_bfloat16(const std::uint16_t* bits, int count, float* scores) {
  std::transform(bits, bits + count, scores, bfloat16_to_float);
}

}  // namespace scalar

#ifdef __x86_64__
#define KVSIEVE_TARGET __attribute__((target("avx2,f16c")))

namespace avx2 {

KVSIEVE_TARGET __m256i eight_above(const float* scores, __m256 threshold) {
  return _mm256_castps_si256(_mm256_cmp_ps(_mm256_loadu_ps(scores), threshold, _CMP_GT_OQ));
}

// Packing works within each half of a vector, and the permutation undoes that.
KVSIEVE_TARGET std::uint64_t thirty_two_above(const float* scores, __m256 threshold) {
  const __m256i low = _mm256_packs_epi32(eight_above(scores, threshold), eight_above(scores + 8, threshold));
  const __m256i high = _mm256_packs_epi32(eight_above(scores + 16, threshold), eight_above(scores + 24, threshold));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
  return static_cast<std::uint32_t>(_mm256_movemask_epi8(bytes));
}

KVSIEVE_TARGET void mark_above(const float* scores, int num_masks, float threshold, std::uint64_t* masks) {
  const __m256 thresholds = _mm256_set1_ps(threshold);
  for (int m = 0; m < num_masks; ++m, scores += kScoresPerMask) {
    masks[m] = thirty_two_above(scores, thresholds) | thirty_two_above(scores + 32, thresholds) << 32;
  }
}

KVSIEVE_TARGET __m128i load_eight(const std::uint16_t* bits) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits));
}

KVSIEVE_TARGET void widen_float16(const std::uint16_t* bits, int count, float* scores) {
  int i = 0;
  for (; i + 8 <= count; i += 8) _mm256_storeu_ps(scores + i, _mm256_cvtph_ps(load_eight(bits + i)));
  scalar::widen_float16(bits + i, count - i, scores + i);
}

KVSIEVE_TARGET void widen_bfloat16(const std::uint16_t* bits, int count, float* scores) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256i words = _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_eight(bits + i)), 16);
    _mm256_storeu_ps(scores + i, _mm256_castsi256_ps(words));
  }
  scalar::widen_bfloat16(bits + i, count - i, scores + i);
}

}  // namespace avx2
#endif

}  // namespace

Scan scan_for([[maybe_unused]] SimdLevel level) {
#ifdef __x86_64__
  if (level >= SimdLevel::kAvx2) return {avx2::mark_above, avx2::widen_float16, avx2::widen_bfloat16};
#endif
  return {scalar::mark_above, scalar::widen_float16, scalar::widen_bfloat16};
}

}  // namespace kvsieve::cpu
