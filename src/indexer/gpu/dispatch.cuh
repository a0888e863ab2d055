// Chooses between the indexer's kernels, for either GPU back end.
#pragma once

#include "indexer/gpu/run.cuh"
#include "indexer/gpu/run_groups.cuh"
#include "indexer/gpu/run_prefixes.cuh"

namespace kvsieve::gpu {

template <class Scorer, class GroupScorer>
void dispatch_topk(const IndexerParams& indexer, const TopkParams& topk, const PrefixGroups& groups,
                   const Context& context) {
  if (indexer.shares_keys()) return run_group_topk<GroupScorer>(indexer, topk, context);
  if (groups.given()) return run_prefix_topk<Scorer, GroupScorer>(indexer, topk, groups, context);
  run_topk<Scorer>(indexer, topk, context, {0, indexer.num_rows});
}

template <class Scorer, class GroupScorer>
void dispatch_scores(const IndexerParams& indexer, const ScoresParams& scores, const Context& context) {
  if (indexer.shares_keys()) return run_group_scores<GroupScorer>(indexer, scores, context);
  run_scores<Scorer>(indexer, scores, context);
}

}  // namespace kvsieve::gpu
