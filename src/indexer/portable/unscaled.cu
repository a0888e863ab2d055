// The portable kernels for keys without scales. They take the dtype, the dimension and the head count at run time.
#include "indexer/backends.h"
#include "indexer/gpu/dispatch.cuh"
#include "indexer/portable/scorer.cuh"
#include "indexer/portable/unscaled_operands.cuh"

namespace kvsieve::portable {

using UnscaledDispatch = gpu::IndexerDispatch<Scorer<UnscaledOperands>, GroupScorer<UnscaledOperands>>;

void unscaled_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                   const Context& context) {
  UnscaledDispatch(params, context).topk(topk, options);
}

void unscaled_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  UnscaledDispatch(params, context).scores(scores);
}

}  // namespace kvsieve::portable
