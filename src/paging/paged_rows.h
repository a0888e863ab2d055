// From a row to its length, its request, its pages and its slots, in a cache of index keys.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "base/portability.h"
#include "formats/paged_cache.h"
#include "formats/unscaled_keys.h"
#include "kvsieve/tensor.h"
#include "paging/block_table.h"

namespace kvsieve {

KVSIEVE_HOST_DEVICE RawIndex no_page() { return {.low = -1}; }

KVSIEVE_HOST_DEVICE int slot_on(RawIndex page, const PagedCache& cache, int position) {
  return page.below(cache.num_granules) ? cache.slot_in(page.low, position) : -1;
}

// One row's line of the block table, or its run of flat keys. The keys of a default line are all unseen.
struct TableLine {
  IndexArray pages;
  int first_key = -1;  // without `pages`: the flat key at position 0

  // The page id of a position that the table can hold.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex page(const PagedCache& cache, int position) const {
    if (pages.data != nullptr) return pages.raw(cache.granule_of(position));
    return first_key >= 0 ? RawIndex{.low = first_key + position} : no_page();
  }

  // The slot of such a position, or -1 if its page id is outside the cache.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int slot(const PagedCache& cache, int position) const {
    return slot_on(page(cache, position), cache, position);
  }

  // The same, in fewer steps, for a line with `pages` and a key that is known to be seen.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int seen_slot(const PagedCache& cache, int position) const {
    return cache.slot_in(pages.low(cache.granule_of(position)), position);
  }
};

struct RowRange {
  int begin = 0;
  int end = 0;
};

// All that a call on a paged cache has. The decode kernel takes no more, since every branch in it costs time.
struct PagedParams {
  int num_rows = 0;
  int num_heads = 0;

  // [rows, heads, value_bytes(cache.format)]. On CUDA the pointer and both strides are multiples of 16.
  const std::uint8_t* q = nullptr;
  std::int64_t q_row_stride_bytes = 0;
  std::int64_t q_head_stride_bytes = 0;

  // [rows, heads] in float32, float16 or bfloat16, or null for ones; strides in elements.
  const void* weights = nullptr;
  DType weights_dtype = DType::kFloat32;
  std::int64_t weights_row_stride = 0;
  std::int64_t weights_head_stride = 0;

  PagedCache cache;

  IndexArray seq_lens;      // for flat keys, the rows' ends
  int max_length = 0;       // lengths are clamped to this: what the table, the row limit and the output can hold
  int expected_length = 0;  // at most max_length; sizes the launch and never changes a result

  BlockTable table;

  int num_requests = 0;  // num_rows without q_indptr
  IndexArray q_indptr;   // optional, [num_requests + 1]

  // For FP4, [rows, heads]: four UE8M0 bytes each; strides in elements.
  const std::uint32_t* q_scales = nullptr;
  std::int64_t q_scales_row_stride = 0;
  std::int64_t q_scales_head_stride = 0;

  KVSIEVE_HOST_DEVICE static constexpr bool is_flat() { return false; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const std::uint8_t* query(int row, int head) const {
    return q + row * q_row_stride_bytes + head * q_head_stride_bytes;
  }

  // The rows that q_indptr gives to a request.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RowRange live_rows() const {
    if (q_indptr.data == nullptr) return {0, num_rows};
    return {q_indptr.raw(0).clamped(num_rows), q_indptr.raw(num_requests).clamped(num_rows)};
  }

  // A row's length, not yet clamped to max_length; 0 outside `live`, which is live_rows() or a part of it.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex raw_length(int row, RowRange live) const {
    if (row < live.begin || row >= live.end) return {0, 0, seq_lens.is_int64};
    return seq_lens.raw(row);
  }

  // The number of positions in a row.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int length(int row) const {
    return raw_length(row, live_rows()).clamped(max_length);
  }

  // The request of a live row. Stays in range whatever q_indptr holds.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int request(int row) const {
    if (q_indptr.data == nullptr) return row;
    // Requests most often have equally many rows.
    const auto likely = static_cast<int>(static_cast<unsigned>(row) * num_requests / num_rows);
    if (likely < num_requests && (q_indptr[likely] <= row) & (row < q_indptr[likely + 1])) return likely;
    int low = 0;
    int high = num_requests;
    // So many requests are most often a few, padded with empty ones for a graph.
    constexpr int kManyRequests = 256;
    for (std::int64_t bound = 1; high > kManyRequests && bound < high; bound *= 16) {
      if (q_indptr[bound] <= row) {
        low = static_cast<int>(bound);
      } else {
        high = static_cast<int>(bound);
      }
    }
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
  [[nodiscard]] KVSIEVE_HOST_DEVICE TableLine table_line(int row) const { return request_line(request(row)); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE TableLine request_line(int owner) const { return table.pages_of<TableLine>(owner); }
};

// A call on a paged cache or on flat keys. Its methods take the place of those above.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
struct IndexerParams : PagedParams {
  IndexArray starts;      // given for flat keys alone, which have no table, q_indptr or table_rows
  bool has_hint = false;  // expected_length is the caller's word, and not just the table's width
  UnscaledKeys unscaled;

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_flat() const { return starts.data != nullptr; }

  // Whether several rows may see the same keys, which is worth reading them once for all.
  [[nodiscard]] bool shares_keys() const { return is_flat() || q_indptr.data != nullptr; }

  // The flat key at a row's position 0. Starts and ends are clamped to the keys.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int start(int row) const { return starts.raw(row).clamped(cache.num_pages); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex raw_length(int row, RowRange live) const {
    if (!is_flat()) return PagedParams::raw_length(row, live);
    return {.low = row >= live.begin && row < live.end ? seq_lens.raw(row).clamped(cache.num_pages) - start(row) : 0};
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int length(int row) const {
    return raw_length(row, live_rows()).clamped(max_length);
  }

  // The same, or 0 unless it is above `least`. The length is read along with the live rows, not after them.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int length_above(int row, int least) const {
    const RawIndex raw = raw_length(row, {0, num_rows});
    const RowRange live = live_rows();
    return row >= live.begin && row < live.end && raw.clamped(max_length) > least ? raw.clamped(max_length) : 0;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE TableLine table_line(int row) const {
    return is_flat() ? TableLine{{}, start(row)} : PagedParams::table_line(row);
  }
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace kvsieve
