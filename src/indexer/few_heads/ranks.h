// The scores of rows of at most four heads on keys without scales, as ranks to select by.
//
// Such a score is so cheap that a key must serve far more rows than the grouped kernel gives it. It has the bits of the
// portable scorer's. An unseen key ranks -inf, and the others above that if the row gets them all.
#pragma once

#include "base/divisor.h"
#include "indexer/params.h"
#include "indexer/ranks/slab.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

struct FewHeadRanks {
  IndexerParams indexer;
  RankSlab slab;
  int k = 0;

  // For paged keys. A row sees one for each `pool_size` of its length, which is clamped to `max_tokens`.
  Divisor pool_size = {};
  int max_tokens = 0;
};

void write_ranks(const FewHeadRanks& ranks, const Context& context);

}  // namespace kvsieve::gpu
