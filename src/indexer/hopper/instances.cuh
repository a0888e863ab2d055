// The Hopper kernels, compiled in one file for each format and padded head count so that they build in parallel.
#pragma once

#include "indexer/gpu/dispatch.cuh"
#include "indexer/hopper/group_scorer.cuh"
#include "indexer/hopper/kernels.h"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

template <class Format, int kHeads>
void Kernels<Format, kHeads>::topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                                   const Context& context) {
  gpu::IndexerDispatch<Scorer<Format, kHeads>, GroupScorer<Format, kHeads>>(params, context).topk(topk, options);
}

template <class Format, int kHeads>
void Kernels<Format, kHeads>::scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::IndexerDispatch<Scorer<Format, kHeads>, GroupScorer<Format, kHeads>>(params, context).scores(scores);
}

}  // namespace kvsieve::hopper
