// Chooses an attention kernel by how many queries share their keys. The two round differently, so for a row that must
// not depend on its batch the choice does not either.
#include "attention/backends.h"
#include "attention/hopper/kernels.h"

namespace kvsieve::hopper {

void attend(const AttentionParams& params, const Context& context) {
  // With fewer rows a prefill loses less on the narrow kernel than decode would by two empty launches.
  constexpr int kMostRowsForOneLaunch = 256;
  if (params.batch_invariant || params.num_rows * params.num_heads > narrow::kMostQueries * params.num_requests) {
    return wide::attend(params, context);
  }
  if (params.q_indptr.data == nullptr || params.num_rows <= kMostRowsForOneLaunch) {
    return narrow::attend(params, context);
  }
  // q_indptr may be a prefill's, padded with empty requests. So both kernels run, and one of them finds nothing to do.
  AttentionParams either = params;
  either.takes = {.above = -1, .most = narrow::kMostQueries};
  narrow::attend(either, context);
  either.takes = {.above = narrow::kMostQueries, .most = kMaxQueries};
  wide::attend(either, context);
}

void attend(const SparseParams& params, const Context& context) {
  // So few queries fill the card only in short pieces, whose partial results the narrow kernel halves.
  constexpr int kSmallBatch = 1024;
  const bool is_small = params.num_rows * params.num_heads <= kSmallBatch;
  const bool is_fp8 = params.format != TokenFormat::kHalves;  // which the wide kernel rounds
  if (params.num_heads <= narrow::kMostQueries || (params.batch_invariant ? is_fp8 : is_small)) {
    narrow::attend(params, context);
  } else {
    wide::attend(params, context);
  }
}

}  // namespace kvsieve::hopper
