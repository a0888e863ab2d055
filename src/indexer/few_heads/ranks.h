// Picks for many rows of at most four heads on keys without scales.
//
// Their scores are so cheap that a key must serve far more rows than the grouped kernel gives it. One kernel writes the
// scores of a slab of rows, with the bits of the portable scorer, and topk selects from them.
#pragma once

#include <cstddef>

#include "base/divisor.h"
#include "indexer/params.h"
#include "indexer/pools/rows.h"
#include "indexer/ranks/slab.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

inline constexpr int kFewHeads = 4;

struct FewHeadRanks {
  IndexerParams indexer;
  int k = 0;

  // For paged keys. A row sees one for each `pool_size` of its length, which is clamped to `max_tokens`.
  Divisor pool_size;
  int max_tokens = 0;

  RankSlab slab = {};
};

void write_ranks(const FewHeadRanks& ranks, const Context& context);

// Writes each row's k positions to `out`, plus its offset if there are any. Returns false, and does nothing, for a call
// that the indexer's own kernels serve better. The context has the workspace that those need.
bool pick_for_few_heads(FewHeadRanks ranks, OutputRows<std::int32_t> out, IndexArray offsets, Device device,
                        Context context, const PooledRows* pooled);

}  // namespace kvsieve::gpu
