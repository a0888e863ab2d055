// The portable kernels. They are compiled for each dimension, and take the format and the head count at run time.
#include "indexer/backends.h"
#include "indexer/gpu/dispatch.cuh"
#include "indexer/portable/scorer.cuh"

namespace kvsieve::portable {

template <int kDim>
using Dispatch = gpu::IndexerDispatch<Scorer<ScaledOperands<kDim>>, GroupScorer<ScaledOperands<kDim>>>;

void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context) {
  if (params.unscaled.given()) return unscaled_topk(params, topk, options, context);
  KeyFormats::with(params.cache.format,
                   [&]<class Format>(Format) { Dispatch<Format::kDim>(params, context).topk(topk, options); });
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  if (params.unscaled.given()) return unscaled_scores(params, scores, context);
  KeyFormats::with(params.cache.format,
                   [&]<class Format>(Format) { Dispatch<Format::kDim>(params, context).scores(scores); });
}

}  // namespace kvsieve::portable
