// Pads the head count to one that has a kernel.
#include "indexer/backends.h"
#include "indexer/hopper/instances.cuh"

namespace kvsieve::hopper {
namespace {

template <class Call>
void with_kernels(int num_heads, Call call) {
  if (num_heads <= 32) return call(Kernels<32>{});
  if (num_heads <= 64) return call(Kernels<64>{});
  call(Kernels<128>{});
}

}  // namespace

void index_topk(const IndexerParams& params, const TopkParams& topk, const Context& context) {
  with_kernels(params.num_heads, [&](auto kernels) { kernels.topk(params, topk, context); });
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  with_kernels(params.num_heads, [&](auto kernels) { kernels.scores(params, scores, context); });
}

}  // namespace kvsieve::hopper
