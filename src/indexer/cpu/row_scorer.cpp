#include "indexer/cpu/row_scorer.h"

namespace kvsieve::cpu {

std::unique_ptr<RowScorer> make_row_scorer(SimdLevel level, const IndexerParams& params, int row) {
  switch (level) {
#ifdef __x86_64__
    case SimdLevel::kAvx512Bf16:
      return make_avx512_bf16_scorer(params, row);
    case SimdLevel::kAvx512:
      return make_avx512_scorer(params, row);
    case SimdLevel::kAvx2:
      return make_avx2_scorer(params, row);
#endif
    default:
      return make_scalar_scorer(params, row);
  }
}

}  // namespace kvsieve::cpu
