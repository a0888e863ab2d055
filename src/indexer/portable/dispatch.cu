// The portable kernels. The format and the head count are run-time values here.
#include "indexer/backends.h"
#include "indexer/gpu/run.cuh"
#include "indexer/gpu/run_groups.cuh"
#include "indexer/gpu/run_prefixes.cuh"
#include "indexer/portable/scorer.cuh"

namespace kvsieve::portable {

void index_topk(const IndexerParams& params, const TopkParams& topk, const PrefixGroups& groups,
                const Context& context) {
  gpu::run_any_topk<Scorer, GroupScorer>(params, topk, groups, context);
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  if (params.shares_keys()) return gpu::run_group_scores<GroupScorer>(params, scores, context);
  gpu::run_scores<Scorer>(params, scores, context);
}

}  // namespace kvsieve::portable
