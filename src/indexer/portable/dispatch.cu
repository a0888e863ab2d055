// The portable kernels. The head count is a run-time value here.
#include "indexer/backends.h"
#include "indexer/gpu/run.cuh"
#include "indexer/portable/scorer.cuh"

namespace kvsieve::portable {

void index_topk(const IndexerParams& params, const TopkParams& topk, const Context& context) {
  gpu::run_topk<Scorer>(params, topk, context);
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::run_scores<Scorer>(params, scores, context);
}

}  // namespace kvsieve::portable
