// Checked arguments as the back ends take them, and the one reading of lengths and tables that they all share.
#pragma once

#include <cstdint>

#include "common/index_array.h"
#include "common/paged_cache.h"
#include "common/portability.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

KVSIEVE_HOST_DEVICE RawIndex no_page() { return {.low = -1}; }

KVSIEVE_HOST_DEVICE int slot_on(RawIndex page, const PagedCache& cache, int position) {
  return page.below(cache.num_pages) ? (page.low << cache.page_shift) + cache.offset_of(position) : -1;
}

// One row's line of the block table.
struct TableLine {
  IndexArray pages;  // null for a line outside the table, whose keys are all unseen

  // The page id of a position that the table can hold.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex page(const PagedCache& cache, int position) const {
    return pages.data != nullptr ? pages.raw(cache.page_of(position)) : no_page();
  }

  // The slot of such a position, or -1 if its page id is outside the cache.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int slot(const PagedCache& cache, int position) const {
    return slot_on(page(cache, position), cache, position);
  }
};

struct RowRange {
  int begin = 0;
  int end = 0;
};

struct IndexerParams {
  int num_rows = 0;
  int num_heads = 0;

  // E4M3 [rows, heads, kHeadDim]. On CUDA the pointer and both strides are multiples of 16.
  const std::uint8_t* q = nullptr;
  std::int64_t q_row_stride_bytes = 0;
  std::int64_t q_head_stride_bytes = 0;

  // [rows, heads] in float32, float16 or bfloat16; strides in elements.
  const void* weights = nullptr;
  DType weights_dtype = DType::kFloat32;
  std::int64_t weights_row_stride = 0;
  std::int64_t weights_head_stride = 0;

  PagedCache cache;

  IndexArray seq_lens;
  int max_length = 0;       // lengths are clamped to this: what the table, the row limit and the output can hold
  int expected_length = 0;  // at most max_length; sizes the launch and never changes a result

  IndexArray table;                    // line 0
  std::int64_t table_line_stride = 0;  // in elements
  std::int64_t num_table_lines = 0;

  int num_requests = 0;   // num_rows without q_indptr
  IndexArray q_indptr;    // optional, [num_requests + 1]
  IndexArray table_rows;  // optional, [num_requests]

  // The rows that q_indptr gives to a request.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RowRange live_rows() const {
    if (q_indptr.data == nullptr) return {0, num_rows};
    return {q_indptr.raw(0).clamped(num_rows), q_indptr.raw(num_requests).clamped(num_rows)};
  }

  // A row's entry of seq_lens; 0 outside `live`, which is live_rows() or a part of it.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex raw_length(int row, RowRange live) const {
    return row >= live.begin && row < live.end ? seq_lens.raw(row) : RawIndex{0, 0, seq_lens.is_int64};
  }

  // The number of positions in a row.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int length(int row) const {
    return raw_length(row, live_rows()).clamped(max_length);
  }

  // The request of a live row. Stays in range whatever q_indptr holds.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int request(int row) const {
    if (q_indptr.data == nullptr) return row;
    int low = 0;
    int high = num_requests;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (q_indptr[middle] <= row) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The table line of a live row.
  [[nodiscard]] KVSIEVE_HOST_DEVICE TableLine table_line(int row) const {
    const int owner = request(row);
    const std::int64_t line = table_rows.data != nullptr ? table_rows[owner] : owner;
    if (line < 0 || line >= num_table_lines) return {};
    return {table.shifted(line * table_line_stride)};
  }
};

// Rows of adjacent elements.
template <class T>
struct OutputRows {
  T* data = nullptr;  // null for an optional output that is left out
  std::int64_t row_stride = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE T* row(int index) const { return data + index * row_stride; }
};

struct TopkParams {
  int k = 0;
  OutputRows<std::int32_t> slots;
  OutputRows<std::int32_t> positions;  // optional
  OutputRows<float> scores;            // optional
};

struct ScoresParams {
  OutputRows<float> scores;
  std::int64_t width = 0;  // at least IndexerParams::max_length
  bool clean = true;       // write -inf from a row's length to the width
};

}  // namespace kvsieve
