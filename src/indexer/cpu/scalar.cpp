// Scoring without intrinsics. The compiler maps the four lanes to the target's baseline vectors, such as SSE2 or NEON.
#define KVSIEVE_TARGET
#include "indexer/cpu/tiled_scorer.h"

namespace kvsieve::cpu {
namespace {

constexpr auto kE4m3Values = byte_values(e4m3_to_float);

struct Scalar {
  using Vector [[gnu::vector_size(16)]] = float;
  static constexpr int kKeysAtOnce = 6;
  static constexpr int kValuesPerWord = 1;
  static constexpr float kDecodedScale = 1.0F;

  static void decode(const std::uint8_t* bytes, int count, float* words) {
    for (int i = 0; i < count; ++i) words[i] = kE4m3Values[bytes[i]];
  }

  static Vector dot(Vector sums, Vector query, float word) { return sums + query * word; }

  static float sum_lanes(Vector lanes) { return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]); }
};

}  // namespace

std::unique_ptr<RowScorer> make_scalar_scorer(const IndexerParams& params, int row) {
  return make_tiled_scorer<Scalar>(params, row);
}

}  // namespace kvsieve::cpu
