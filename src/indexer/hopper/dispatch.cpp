// Finds the kernels of the format and the padded head count that the route names.
#include "indexer/backends.h"
#include "indexer/hopper/kernels.h"
#include "indexer/scorer_route.h"

namespace kvsieve::hopper {
namespace {

template <class Call>
void with_kernels(const IndexerParams& params, Call call) {
  const int heads = gpu::route_scorer(Backend::kHopper, params.cache.format, params.num_heads).padded_heads;
  KeyFormats::with(params.cache.format, [&]<gpu::ForHopper Format>(Format) {
    if (heads == 32) return call(Kernels<Format, 32>{});
    if (heads == 64) return call(Kernels<Format, 64>{});
    call(Kernels<Format, 128>{});
  });
}

}  // namespace

void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context) {
  with_kernels(params, [&](auto kernels) { kernels.topk(params, topk, options, context); });
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  with_kernels(params, [&](auto kernels) { kernels.scores(params, scores, context); });
}

}  // namespace kvsieve::hopper
