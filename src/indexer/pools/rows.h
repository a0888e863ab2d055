// index_topk on pooled keys. One step before it counts each row's pools, and one after it turns picked pools into
// tokens. Until then a row of the output holds what index_topk reads and writes: k positions, k slots and the length.
#pragma once

#include <array>
#include <cstdint>

#include "base/divisor.h"
#include "base/portability.h"
#include "indexer/params.h"
#include "indexer/ranks/slab.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct PooledRows {
  PagedParams indexer;  // its seq_lens count tokens
  int k = 0;
  Divisor pool_size;       // at least 2, which leaves that room in the output
  int max_tokens = 0;      // lengths are clamped to this
  IndexLines token_table;  // optional; it has the lines of the indexer's table
  Divisor token_page_size;
  int max_token_pages = 0;  // whose slots fit an int32
  OutputRows<std::int32_t> out;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int width() const { return (k + 1) * pool_size - 1; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int length_column() const { return 2 * k; }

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
    out.row(row)[length_column()] = pool_size.quotient(tokens_of(row).count);
  }

  // Writes every step-th entry of a row from `first` on. It has `count` picks, which pool_of(pick) reads
  // elsewhere.
  template <class PoolOf>
  KVSIEVE_HOST_DEVICE void expand(int row, const Tokens& tokens, PoolOf pool_of, int count, int first, int step) const {
    const int open_pool = pool_size.quotient(tokens.count);
    const int size = count * pool_size + pool_size.remainder(tokens.count);
    KVSIEVE_ROLLED
    for (; first < width(); first += kBatch * step) {
      std::array<int, kBatch> positions{};
      std::array<RawIndex, kBatch> pages{};
      KVSIEVE_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int i = first + j * step;
        const int pick = pool_size.quotient(i);
        positions[j] = i + ((pick < count ? pool_of(pick) : open_pool) - pick) * pool_size;
        if (token_table.given() && i < size) pages[j] = tokens.pages.raw(token_page_size.quotient(positions[j]));
      }
      KVSIEVE_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int i = first + j * step;
        if (i < width()) out.row(row)[i] = i < size ? result(pages[j], positions[j]) : -1;
      }
    }
  }

 private:
  // The page ids that a thread loads at once. With that a team takes 2,048 tokens and an open pool in one turn.
  static constexpr int kBatch = 5;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int result(RawIndex page, int position) const {
    if (!token_table.given()) return position;
    return page.below(max_token_pages) ? page.low * token_page_size + token_page_size.remainder(position) : -1;
  }
};

namespace cpu {
void count_pools(const PooledRows& rows, const Context& context);
void expand_pools(const PooledRows& rows, const Context& context);
}  // namespace cpu

namespace gpu {
void count_pools(const PooledRows& rows, const Context& context);
void expand_pools(const PooledRows& rows, const Context& context);

// Selects from a slab's ranks and expands, with a block for each row.
void select_pools(const PooledRows& rows, const RankSlab& slab, const Context& context);
}  // namespace gpu

}  // namespace kvsieve
