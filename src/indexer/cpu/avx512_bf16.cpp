// Scoring with AVX-512's bfloat16 dot products. E4M3 is exact in bfloat16, and the sums are float32.
#ifdef __x86_64__

#include "cpu/x86_intrinsics.h"

#include <bit>

#define KVSIEVE_TARGET __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512bf16,fma")))
#include "indexer/cpu/tiled_scorer.h"

namespace kvsieve::cpu {
namespace {

// One byte of the float32 of each E4M3 magnitude. The top two make its bfloat16.
constexpr std::array<std::uint8_t, 128> byte_table(int shift) {
  std::array<std::uint8_t, 128> table{};
  for (std::uint8_t code = 0; code < 128; ++code) {
    table[code] = static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(e4m3_to_float(code)) >> shift);
  }
  return table;
}

alignas(64) constexpr auto kLowBytes = byte_table(16);
alignas(64) constexpr auto kHighBytes = byte_table(24);

struct Avx512Bf16 {
  using Vector = __m512;
  static constexpr int kKeysAtOnce = 12;
  static constexpr int kValuesPerWord = 2;  // in bfloat16
  static constexpr float kDecodedScale = 1.0F;

  // Ignores the top bit of each code, the sign.
  KVSIEVE_TARGET static __m512i look_up(const std::array<std::uint8_t, 128>& table, __m512i codes) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table.data()), codes, _mm512_load_si512(table.data() + 64));
  }

  KVSIEVE_TARGET static void decode(const std::uint8_t* bytes, int count, float* words) {
    for (int i = 0; i < count / 2; i += 32, bytes += 64) {
      const __m512i codes = _mm512_loadu_si512(bytes);
      const __m512i low = look_up(kLowBytes, codes);
      const __m512i high = look_up(kHighBytes, codes) | (codes & _mm512_set1_epi8(-0x80));
      _mm512_store_si512(words + i, _mm512_unpacklo_epi8(low, high));
      _mm512_store_si512(words + i + 16, _mm512_unpackhi_epi8(low, high));
    }
  }

  KVSIEVE_TARGET static Vector dot(Vector sums, Vector query, float word) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(query), reinterpret_cast<__m512bh>(_mm512_set1_ps(word)));
  }

  KVSIEVE_TARGET static float sum_lanes(Vector lanes) { return _mm512_reduce_add_ps(lanes); }
};

}  // namespace

std::unique_ptr<RowScorer> make_avx512_bf16_scorer(const IndexerParams& params, int row) {
  return make_tiled_scorer<Avx512Bf16>(params, row);
}

}  // namespace kvsieve::cpu

#endif
