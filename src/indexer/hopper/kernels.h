// The Hopper kernels of one format and padded head count. instances.cuh defines them.
#pragma once

#include "indexer/params.h"
#include "kvsieve/context.h"

namespace kvsieve::hopper {

template <class Format, int kHeads>
struct Kernels {
  static void topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                   const Context& context);
  static void scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);
};

}  // namespace kvsieve::hopper
