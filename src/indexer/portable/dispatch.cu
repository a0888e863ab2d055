// The portable kernels. The format and the head count are run-time values here.
#include "indexer/backends.h"
#include "indexer/gpu/dispatch.cuh"
#include "indexer/portable/scorer.cuh"

namespace kvsieve::portable {

void index_topk(const IndexerParams& params, const TopkParams& topk, const PrefixGroups& groups,
                const Context& context) {
  gpu::IndexerDispatch<Scorer, GroupScorer>(params, context).topk(topk, groups);
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  gpu::IndexerDispatch<Scorer, GroupScorer>(params, context).scores(scores);
}

}  // namespace kvsieve::portable
