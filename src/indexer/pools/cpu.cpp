// The steps around index_topk for pooled keys, on the CPU.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/threads.h"
#include "indexer/pools/rows.h"

namespace kvsieve::cpu {

void count_pools(const PooledRows& rows, const Context& /*context*/) {
  for (int row = 0; row < rows.indexer.num_rows; ++row) rows.count_pools(row);
}

void expand_pools(const PooledRows& rows, const Context& context) {
  parallel_for(rows.indexer.num_rows, context.num_threads, [&](std::int64_t task) {
    const int row = static_cast<int>(task);
    std::int32_t* first = rows.out.row(row);
    const std::vector<std::int32_t> pools(first, std::find(first, first + rows.k, -1));
    rows.expand(row, rows.tokens_of(row), [&](int pick) { return pools[pick]; }, static_cast<int>(pools.size()), 0, 1);
  });
}

}  // namespace kvsieve::cpu
