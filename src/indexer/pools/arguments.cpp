#include "indexer/pools/arguments.h"

#include <algorithm>
#include <cstdint>

#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/value_checks.h"
#include "indexer/arguments.h"
#include "paging/checks.h"

namespace kvsieve {

PooledRows check_pooling(const char* call, const IndexerInputs& inputs, const IndexerParams& params, int k,
                         const Pooling& pooling, const Tensor& out) {
  refuse_topk_options(call, inputs);
  PooledRows rows;
  rows.indexer = static_cast<const PagedParams&>(params);
  rows.k = k;
  rows.pool_size = check_range(call, "pool_size", pooling.pool_size, 2, kMaxPoolSize);
  rows.token_page_size = check_range(call, "token_page_size", pooling.token_page_size, 1, kMaxBlockSize);
  rows.max_token_pages = kMaxSlots / rows.token_page_size;
  rows.max_tokens = (params.max_length + 1) * rows.pool_size - 1;  // the open pool needs no page yet

  const Argument q(call, "q", inputs.q);
  if (pooling.token_table.given()) {
    const Argument pages = q.sibling("block_table", inputs.block_table);
    const Argument table =
        q.sibling("token_table", pooling.token_table).indices().shape({pages.size(0), "pages"}, &pages);
    rows.token_table = {table.index_array(1), table.stride(0)};
    const std::int64_t columns = table.count(1, kMaxSlots, "columns");
    rows.max_tokens = static_cast<int>(std::min<std::int64_t>(rows.max_tokens, columns * rows.token_page_size));
  }
  rows.out = {static_cast<std::int32_t*>(out.data),
              check_output_rows(q, "out", out, DType::kInt32, rows.width(), "(k + 1) * pool_size - 1")};
  return rows;
}

void check_pooled_values(const char* call, const IndexerInputs& inputs, IndexerParams params, const Pooling& pooling,
                         PooledRows rows, const Context& context) {
  HostMirror host(context);
  params.seq_lens.data = host.data(inputs.seq_lens);
  mirror_paging(call, {"q_indptr", inputs.q_indptr, inputs.block_table, inputs.table_rows}, host, params);
  rows.token_table.first.data = host.data(pooling.token_table);
  const RowRange live = params.live_rows();
  for (int row = live.begin; row < live.end; ++row) {
    const auto tokens =
        static_cast<int>(check_element(call, "row", "token_lens", params.seq_lens, row, rows.max_tokens));
    if (tokens == 0) continue;
    const int request = params.request(row);
    const std::int64_t line = line_of(params.table.table_rows, request);
    if (params.table.find_line(request) < 0) {
      fail(call, "row ", row, ": table_rows[", request, "] is ", line, ", expected a line of block_table");
    }
    check_pages(call, params, request, tokens / rows.pool_size, "row", row);
    for (int i = 0; rows.token_table.given() && i <= (tokens - 1) / rows.token_page_size; ++i) {
      if (rows.token_table[line].raw(i).below(rows.max_token_pages)) continue;
      fail(call, "row ", row, ": token_table[", line, ", ", i, "] is ", rows.token_table[line][i], ", expected 0 to ",
           rows.max_token_pages - 1);
    }
  }
}

}  // namespace kvsieve
