// The Hopper kernels, compiled in one file for each format and padded head count so that they build in parallel.
#pragma once

#include "indexer/gpu/run.cuh"
#include "indexer/gpu/run_groups.cuh"
#include "indexer/gpu/run_prefixes.cuh"
#include "indexer/hopper/group_scorer.cuh"
#include "indexer/hopper/kernels.h"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

template <KeyFormat kFormat, int kHeads>
void Kernels<kFormat, kHeads>::topk(const IndexerParams& params, const TopkParams& topk, const PrefixGroups& groups,
                                    const Context& context) {
  gpu::run_any_topk<Scorer<kFormat, kHeads>, GroupScorer<kFormat, kHeads>>(params, topk, groups, context);
}

template <KeyFormat kFormat, int kHeads>
void Kernels<kFormat, kHeads>::scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  if (params.shares_keys()) return gpu::run_group_scores<GroupScorer<kFormat, kHeads>>(params, scores, context);
  gpu::run_scores<Scorer<kFormat, kHeads>>(params, scores, context);
}

}  // namespace kvsieve::hopper
