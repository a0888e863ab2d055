// Chooses an attention kernel by how many queries share their keys.
#include <cstdint>

#include "attention/backends.h"
#include "attention/hopper/kernels.h"

namespace kvsieve::hopper {

// The two kernels round differently, so a row that must not depend on its batch always gets the same.
void mla_attention(const AttentionParams& params, const Context& context) {
  const std::int64_t queries = std::int64_t{params.num_rows} * params.num_heads;
  if (!params.batch_invariant && queries <= std::int64_t{kNarrowQueries} * params.num_requests) {
    attend_narrow(params, context);
  } else {
    attend_wide(params, context);
  }
}

void sparse_mla_attention(const SparseParams& params, const Context& context) {
  if (params.num_heads <= kNarrowQueries) {
    attend_narrow(params, context);
  } else {
    attend_wide(params, context);
  }
}

}  // namespace kvsieve::hopper
