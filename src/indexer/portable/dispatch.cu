// The portable kernels. The format and the head count are run-time values here.
#include "indexer/backends.h"
#include "indexer/gpu/dispatch.cuh"
#include "indexer/portable/scorer.cuh"

namespace kvsieve::portable {

void index_topk(const IndexerParams& params, const TopkParams& topk, const PrefixGroups& groups,
                const Context& context) {
  gpu::dispatch_topk<Scorer, GroupScorer>(params, topk, groups, context);
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::dispatch_scores<Scorer, GroupScorer>(params, scores, context);
}

}  // namespace kvsieve::portable
