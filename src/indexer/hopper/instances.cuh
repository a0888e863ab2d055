// The Hopper kernels, compiled in one file for each format and padded head count so that they build in parallel.
#pragma once

#include "indexer/gpu/dispatch.cuh"
#include "indexer/hopper/group_scorer.cuh"
#include "indexer/hopper/kernels.h"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

template <KeyFormat kFormat, int kHeads>
void Kernels<kFormat, kHeads>::topk(const IndexerParams& params, const TopkParams& topk, const PrefixGroups& groups,
                                    const Context& context) {
  gpu::IndexerDispatch<Scorer<kFormat, kHeads>, GroupScorer<kFormat, kHeads>>(params, context).topk(topk, groups);
}

template <KeyFormat kFormat, int kHeads>
void Kernels<kFormat, kHeads>::scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::IndexerDispatch<Scorer<kFormat, kHeads>, GroupScorer<kFormat, kHeads>>(params, context).scores(scores);
}

}  // namespace kvsieve::hopper
