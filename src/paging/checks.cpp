#include "paging/checks.h"

#include <algorithm>

#include "kvsieve/limits.h"

namespace kvsieve {

BlockTable read_block_table(const Argument& table) {
  if (table.size(1) > kMaxSlots) table.fail_shape("at most ", kMaxSlots, " columns");
  return {{table.index_array(1), table.stride(0)}, table.size(0)};
}

BlockTable check_block_table(Argument table, const Tensor& table_rows, std::int64_t num_requests,
                             const Argument& counter) {
  if (!table_rows.given()) table.shape({num_requests, table.size(1)}, &counter);
  return read_block_table(table);
}

void check_paging(const Argument& rows, const Paging& paging, IndexerParams& params) {
  Argument counter = rows;  // the argument that says how many requests there are
  params.num_requests = params.num_rows;
  if (paging.indptr.given()) {
    counter = rows.sibling(paging.indptr_name, paging.indptr).indices().shape({"requests + 1"});
    if (counter.size(0) < 1 || counter.size(0) > kMaxRows) counter.fail_shape("1 to ", kMaxRows, " elements");
    params.num_requests = static_cast<int>(counter.size(0) - 1);
    params.q_indptr = counter.index_array();
  }

  const Argument table = rows.sibling("block_table", paging.block_table).indices().shape({"requests", "pages"});
  if (paging.table_rows.given()) {
    params.table_rows =
        rows.sibling("table_rows", paging.table_rows).indices().shape({params.num_requests}, &counter).index_array();
  }
  params.table = check_block_table(table, paging.table_rows, params.num_requests, counter);
  params.max_length = static_cast<int>(std::min<std::int64_t>(table.size(1) * params.cache.page_size(), kMaxRowLength));
}

void mirror_paging(const char* call, const Paging& paging, HostMirror& host, IndexerParams& params) {
  params.table.first.data = host.data(paging.block_table);
  params.q_indptr.data = host.data(paging.indptr);
  params.table_rows.data = host.data(paging.table_rows);
  if (!paging.indptr.given()) return;

  std::int64_t previous = 0;
  for (int i = 0; i <= params.num_requests; ++i) {
    const std::int64_t row = params.q_indptr[i];
    if (row < previous || row > params.num_rows) {
      fail(call, paging.indptr_name, "[", i, "] is row ", row, ", expected ", previous, " to ", params.num_rows,
           " so that it never falls and stays within the rows");
    }
    previous = row;
  }
}

void check_pages(const char* call, const IndexerParams& params, int request, int length, const char* noun, int index) {
  if (length == 0) return;
  const std::int64_t line = line_of(params.table_rows, request);
  if (params.table.find_line(params.table_rows, request) < 0) {
    fail(call, noun, " ", index, ": table_rows[", request, "] is ", line, ", expected one of block_table's ",
         params.table.num_lines, " lines");
  }
  const IndexArray pages = params.request_line(request).pages;
  for (int i = 0; i <= params.cache.page_of(length - 1); ++i) {
    if (pages[i] < 0 || pages[i] >= params.cache.num_pages) {
      fail(call, noun, " ", index, ": block_table[", line, ", ", i, "] is ", pages[i], ", expected one of the cache's ",
           params.cache.num_pages, " pages");
    }
  }
}

}  // namespace kvsieve
