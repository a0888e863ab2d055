// The Hopper kernels, compiled in one file for each padded head count so that they build in parallel.
#pragma once

#include "indexer/gpu/run.cuh"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

template <int kHeads>
struct Kernels {
  static void topk(const IndexerParams& params, const TopkParams& topk, const Context& context);
  static void scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);
};

template <int kHeads>
void Kernels<kHeads>::topk(const IndexerParams& params, const TopkParams& topk, const Context& context) {
  gpu::run_topk<Scorer<kHeads>>(params, topk, context);
}

template <int kHeads>
void Kernels<kHeads>::scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::run_scores<Scorer<kHeads>>(params, scores, context);
}

extern template struct Kernels<32>;
extern template struct Kernels<64>;
extern template struct Kernels<128>;

}  // namespace kvsieve::hopper
