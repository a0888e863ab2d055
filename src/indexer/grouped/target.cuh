// index_topk's outputs as BracketSelect's callers take them.
#pragma once

#include "indexer/params.h"
#include "select/row_target.cuh"

namespace kvsieve::gpu {

// Unseen keys have scored -inf, so every pick has a slot.
__device__ inline RowTarget target_of(const IndexerParams& params, const TopkParams& topk, int row, TableLine line) {
  RowTarget target{.results = topk.slots.row(row),
                   .positions = topk.positions.data != nullptr ? topk.positions.row(row) : nullptr,
                   .scores = topk.scores.data != nullptr ? topk.scores.row(row) : nullptr};
  if (params.is_flat()) {
    target.offset = topk.result(params, row, 0, 0);
  } else {
    target.set_pages(line.pages, params.cache.granule_shift);
  }
  return target;
}

}  // namespace kvsieve::gpu
