// Pooled and flat calls with few heads on a GPU: one kernel ranks a slab of rows, and the next selects.
#pragma once

#include <optional>

#include "indexer/few_heads/route.h"
#include "indexer/params.h"
#include "indexer/pools/rows.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

// There is none on the CPU, or with less than the workspace of rows that share keys.
std::optional<FewHeadsRoute> find_few_heads_route(const IndexerParams& params, int k, Device device,
                                                  const Context& context);

// `topk` asks for no scores.
void pick_flat_keys(const FewHeadsRoute& route, const IndexerParams& params, const TopkParams& topk, Device device,
                    const Context& context);

void pick_pools(const FewHeadsRoute& route, const IndexerParams& params, const PooledRows& rows, Device device,
                const Context& context);

}  // namespace kvsieve::gpu
