// index_topk on pooled keys. One step before it counts each row's pools, and one after it turns picked pools into
// tokens. Until then a row of the output holds what index_topk reads and writes: k positions, k slots and the length.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "kvsieve/limits.h"

namespace kvsieve {

struct PooledRows {
  PagedParams indexer;  // its seq_lens count tokens
  int k = 0;
  int pool_size = 0;       // at least 2, which leaves that room in the output
  int max_tokens = 0;      // lengths are clamped to this
  IndexLines token_table;  // optional; it has the lines of the indexer's table
  int token_page_size = 0;
  OutputRows<std::int32_t> out;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int width() const { return (k + 1) * pool_size - 1; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int length_column() const { return 2 * k; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_token_pages() const { return kMaxSlots / token_page_size; }

  [[nodiscard]] IndexArray pool_lens() const { return {out.data + length_column(), out.row_stride}; }
  [[nodiscard]] TopkParams picks() const { return {k, {out.data + k, out.row_stride}, out, {}, {}}; }

  struct Tokens {
    int count = 0;
    IndexArray pages;  // with a token_table
  };

  // A row has none without a request, or without a line of the tables.
  [[nodiscard]] KVSIEVE_HOST_DEVICE Tokens tokens_of(int row) const {
    const int count = indexer.raw_length(row, indexer.live_rows()).clamped(max_tokens);
    const std::int64_t line = count > 0 ? indexer.table.find_line(indexer.request(row)) : -1;
    if (line < 0) return {};
    return {count, token_table.given() ? token_table[line] : IndexArray{}};
  }

  KVSIEVE_HOST_DEVICE void count_pools(int row) const {
    out.row(row)[length_column()] = tokens_of(row).count / pool_size;
  }

  // Writes every step-th entry of a row from `first` on. `pools` is a copy of its positions, of which `count` are
  // picks.
  KVSIEVE_HOST_DEVICE void expand(int row, const std::int32_t* pools, int count, int first, int step) const {
    const Tokens tokens = tokens_of(row);
    const int open_pool = tokens.count / pool_size;
    const int size = count * pool_size + tokens.count % pool_size;
    for (int i = first; i < width(); i += step) {
      const int pool = i / pool_size < count ? pools[i / pool_size] : open_pool;
      out.row(row)[i] = i < size ? result(tokens, pool * pool_size + i % pool_size) : -1;
    }
  }

 private:
  [[nodiscard]] KVSIEVE_HOST_DEVICE int result(const Tokens& tokens, int position) const {
    if (!token_table.given()) return position;
    const RawIndex page = tokens.pages.raw(position / token_page_size);
    return page.below(max_token_pages()) ? page.low * token_page_size + position % token_page_size : -1;
  }
};

namespace cpu {
void count_pools(const PooledRows& rows, const Context& context);
void expand_pools(const PooledRows& rows, const Context& context);
}  // namespace cpu

namespace gpu {
void count_pools(const PooledRows& rows, const Context& context);
void expand_pools(const PooledRows& rows, const Context& context);
}  // namespace gpu

}  // namespace kvsieve
