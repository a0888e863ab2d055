// Checked arguments of attention as the back ends take them, and the one reading of the indices that they all share.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "base/divisor.h"
#include "base/index_array.h"
#include "base/portability.h"
#include "formats/token_formats.h"
#include "kvsieve/limits.h"
#include "kvsieve/tensor.h"
#include "paging/block_table.h"

namespace kvsieve {

// A two-dimensional array of vectors whose values are adjacent: rows by heads, or pages by keys. On CUDA every vector
// of 16-bit values starts at a multiple of 16 bytes.
template <class T>
struct Vectors {
  T* data = nullptr;
  std::int64_t outer_stride = 0;  // in elements
  std::int64_t inner_stride = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE T* at(int outer, int inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }
};

// Queries or keys, as the bits of float16 or bfloat16.
struct LatentVectors {
  Vectors<const std::uint16_t> latent;
  Vectors<const std::uint16_t> rope;
};

struct AttentionRequest {
  int first_row = 0;
  int num_rows = 0;
  int length = 0;               // its keys
  std::int64_t first_page = 0;  // where its page ids start, in elements from AttentionParams::kv_indices.data
};

// What dense and sparse attention share: the queries, and what becomes of them.
struct QueryParams {
  int num_rows = 0;  // times the heads, at most kMaxQueries
  Divisor num_heads;
  DType dtype = DType::kBFloat16;    // or float16; of the queries, 16-bit keys and the output
  TokenFormat format = kHalfTokens;  // of the keys, or of their first cache. Packed ones' queries are bfloat16.
  LatentVectors queries;             // [rows, heads]; `rope.data` is null if keys have only their latent values

  int head_dim = 0;  // of grouped-query attention, whose keys have no format and whose values lie apart; 0 for MLA

  float scale_log2 = 1.0F;  // sm_scale * log2(e); positive and finite
  float lse_unit = 1.0F;    // multiplies the base-2 log-sum-exp: 1, or ln(2) for base e
  bool batch_invariant = false;
  Vectors<const float> sinks;  // optional, [1, heads] of one logit, in base e

  Vectors<std::uint16_t> out;  // [rows, heads] of out_dim() values
  Vectors<float> lse;          // [rows, heads] of one value
  Vectors<float> max_logits;   // optional; like `lse`, and in its unit

  [[nodiscard]] int out_dim() const { return head_dim > 0 ? head_dim : latent_values(format); }

  // Both are in base 2. A maximum passes over NaN, so it is told by the lse.
  KVSIEVE_HOST_DEVICE void write_lse(int row, int head, float lse_log2, float top) const {
    *lse.at(row, head) = lse_log2 * lse_unit;
    if (max_logits.data != nullptr) *max_logits.at(row, head) = (std::isnan(lse_log2) ? lse_log2 : top) * lse_unit;
  }
};

// Which batches a kernel takes, by the mean number of queries in the requests that have any.
struct QueryRange {
  int above = 0;
  int most = 0;  // 0 for every batch
};

struct AttentionParams : QueryParams {
  LatentVectors keys;  // [pages, page_size]; in FP8, the two parts that TokenCache describes
  int num_pages = 0;
  Divisor page_size;  // any size

  int num_requests = 0;   // at most kMaxRequests; num_rows without q_indptr
  IndexArray q_indptr;    // optional, [num_requests + 1]
  IndexArray kv_indptr;   // [num_requests + 1]; left out for a block table
  IndexArray kv_indices;  // the list of page ids, or line 0 of the table
  int num_indices = 0;    // in the list, or in a line
  IndexArray kv_lens;     // [num_requests]; optional for a list of pages of one key

  std::int64_t table_line_stride = 0;  // in elements
  std::int64_t num_table_lines = 0;
  IndexArray table_rows;  // optional, for a table: [num_requests]

  bool causal = true;
  QueryRange takes;

  [[nodiscard]] KVSIEVE_HOST_DEVICE BlockTable table() const {
    return {{kv_indices, table_line_stride}, num_table_lines, num_indices, table_rows};
  }

  // No request is longer.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_length() const { return keys_in(num_indices); }

  // Requests -1 and num_requests have no keys. They hold the rows before and after those of the others, so that every
  // row is in some request, and in exactly one unless q_indptr falls. Offsets are clamped to their arrays, and a length
  // to its pages. A request whose line is outside the table has no keys.
  [[nodiscard]] KVSIEVE_HOST_DEVICE AttentionRequest request(int index) const {
    const bool is_real = index >= 0 && index < num_requests;
    const bool is_listed = kv_indptr.data != nullptr;
    const RawIndex begin = q_indptr.raw_or(index >= 0, index, greater(index, 0));
    const RawIndex end = q_indptr.raw_or(index < num_requests, index + 1, index < num_requests ? index + 1 : num_rows);
    const RawIndex first_entry = kv_indptr.raw_or(is_real, index, 0);
    const RawIndex end_entry = kv_indptr.raw_or(is_real, index + 1, 0);
    const RawIndex line = table_rows.raw_or(is_real, index, greater(index, 0));
    const RawIndex length = kv_lens.raw_or(is_real, index, INT32_MAX);

    AttentionRequest result;
    result.first_row = begin.clamped(num_rows);
    result.num_rows = greater(end.clamped(num_rows) - result.first_row, 0);
    const int start = first_entry.clamped(num_indices);
    const bool has_line = is_real && table().has(line);
    const int line_pages = has_line ? num_indices : 0;
    result.length =
        length.clamped(keys_in(is_listed ? greater(end_entry.clamped(num_indices) - start, 0) : line_pages));
    result.first_page = is_listed ? start * kv_indices.stride : line.low * table_line_stride;
    return result;
  }

  // How many of its request's first keys a row sees. Causal rows align to the end of the keys.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int visible(const AttentionRequest& request, int row) const {
    return causal ? greater(request.length - (request.first_row + request.num_rows - 1 - row), 0) : request.length;
  }

  // The page id of a position within the request's length. Its keys are unseen unless it is below(num_pages).
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex page(const AttentionRequest& request, int position) const {
    return kv_indices.shifted(request.first_page).raw(page_size.quotient(position));
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset_in_page(int position) const { return page_size.remainder(position); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int keys_in(int pages) const {
    return static_cast<int>(lesser<std::int64_t>(std::int64_t{pages} * page_size, kMaxRowLength));
  }
};

// merge_states. Strides are in elements. On CUDA every vector starts at a multiple of four elements.
struct MergeParams {
  int num_rows = 0;  // times the heads, at most kMaxQueries
  int num_states = 0;
  int num_heads = 0;
  int dim = 0;                     // a multiple of four
  DType dtype = DType::kBFloat16;  // float16 and float32 too; of `values` and `out`

  const void* values = nullptr;  // [rows, states, heads, dim]
  std::int64_t values_row_stride = 0;
  std::int64_t values_state_stride = 0;
  std::int64_t values_head_stride = 0;

  Vectors<const float> lses;  // [rows, heads] of state 0
  std::int64_t lses_state_stride = 0;
  float lse_unit = 1.0F;  // of `lses` and `out_lse`, as in AttentionParams

  void* out = nullptr;  // [rows, heads, dim]
  std::int64_t out_row_stride = 0;
  std::int64_t out_head_stride = 0;
  Vectors<float> out_lse;

  // It is -inf for a state of no keys, which is left out whatever its values. FlashMLA marks those with +inf.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float lse(int row, int head, int state) const {
    const float value = lses.at(row, head)[state * lses_state_stride];
    return value == std::numeric_limits<float>::infinity() ? -value : value;
  }
};

}  // namespace kvsieve
