// The arguments that only index_topk_pooled has.
#pragma once

#include "indexer/pools/rows.h"
#include "kvsieve/indexer.h"

namespace kvsieve {

// Follows check_inputs.
PooledRows check_pooling(const char* call, const IndexerInputs& inputs, const IndexerParams& params, int k,
                         const Pooling& pooling, const Tensor& out);

// Throws for the first value that the back ends would clamp or skip. Waits for the stream.
void check_pooled_values(const char* call, const IndexerInputs& inputs, IndexerParams params, const Pooling& pooling,
                         PooledRows rows, const Context& context);

}  // namespace kvsieve
