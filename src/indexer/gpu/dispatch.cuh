// Chooses between the indexer's kernels, for either GPU back end.
#pragma once

#include "indexer/decode/run.cuh"
#include "indexer/grouped/run.cuh"
#include "indexer/grouped/run_prefixes.cuh"

namespace kvsieve::gpu {

// Selecting in a second kernel takes longer than reading this many tiles in each block again from L2.
inline constexpr int kMinGroupedTilesPerBlock = 64;

// A small batch of speculative rows is faster as decode, if no block has several rows to select from.
inline bool runs_as_decode(const IndexerParams& indexer) {
  if (indexer.is_flat()) return false;
  const int blocks = max_blocks(current_device_facts().num_sms);
  return indexer.num_rows <= blocks &&
         indexer.num_rows * tiles_of(indexer.expected_length) <= kMinGroupedTilesPerBlock * blocks;
}

template <class Scorer, class GroupScorer>
void dispatch_topk(const IndexerParams& indexer, const TopkParams& topk, const PrefixGroups& groups,
                   const Context& context) {
  const RowRange rows{0, indexer.num_rows};
  if (groups.given() && prefixes_may_pay(indexer, topk)) {
    return run_prefix_topk<Scorer, GroupScorer>(indexer, topk, groups, context);
  }
  if (!indexer.shares_keys() || runs_as_decode(indexer)) return run_topk<Scorer>(indexer, topk, context, rows);
  if (indexer.may_be_decode()) run_topk<Scorer>(indexer, topk, context, rows, {.to_several_rows = true});
  run_group_topk<GroupScorer>(indexer, topk, context);
}

template <class Scorer, class GroupScorer>
void dispatch_scores(const IndexerParams& indexer, const ScoresParams& scores, const Context& context) {
  if (!indexer.shares_keys() || (indexer.may_be_decode() && runs_as_decode(indexer))) {
    return run_scores<Scorer>(indexer, scores, context);
  }
  if (indexer.may_be_decode()) run_scores<Scorer>(indexer, scores, context, {.to_several_rows = true});
  run_group_scores<GroupScorer>(indexer, scores, context);
}

}  // namespace kvsieve::gpu
