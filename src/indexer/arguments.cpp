#include "indexer/arguments.h"

#include <algorithm>
#include <cstdlib>
#include <type_traits>

#include "common/cache_checks.h"
#include "common/checks.h"
#include "common/value_checks.h"

namespace kvsieve {
namespace {

constexpr int kCudaQueryAlignment = 16;

void check_query(Argument& q, IndexerParams& params) {
  q.dtype({DType::kFloat8E4M3}).shape({"rows", "heads", kHeadDim});
  if (q.size(0) > kMaxRows) q.fail_shape("at most ", kMaxRows, " rows");
  if (q.size(1) < 1 || q.size(1) > kMaxHeads) q.fail_shape("1 to ", kMaxHeads, " heads");
  q.contiguous_from(2);
  if (q.on_cuda()) q.aligned(kCudaQueryAlignment, 2);

  params.num_rows = static_cast<int>(q.size(0));
  params.num_heads = static_cast<int>(q.size(1));
  params.q = static_cast<const std::uint8_t*>(q.tensor().data);
  params.q_head_stride_bytes = q.stride(1, kHeadDim);
  params.q_row_stride_bytes = q.stride(0, params.num_heads * params.q_head_stride_bytes);
}

void check_weights(const Argument& q, const Tensor& tensor, IndexerParams& params) {
  const Argument weights = q.sibling("weights", tensor).floats().shape_or_column({q.size(0), q.size(1)}, &q);
  params.weights = tensor.data;
  params.weights_dtype = tensor.dtype;
  params.weights_row_stride = weights.stride(0, params.num_heads);
  params.weights_head_stride = weights.stride(1, 1);
}

// Rows belong to requests (q_indptr), and requests to lines of the table (table_rows).
void check_paging(const Argument& q, const IndexerInputs& inputs, IndexerParams& params) {
  Argument counter = q;  // the argument that says how many requests there are
  params.num_requests = params.num_rows;
  if (inputs.q_indptr.given()) {
    counter = q.sibling("q_indptr", inputs.q_indptr).indices().shape({"requests + 1"});
    if (counter.size(0) < 1 || counter.size(0) > kMaxRows) counter.fail_shape("1 to ", kMaxRows, " elements");
    params.num_requests = static_cast<int>(counter.size(0) - 1);
    params.q_indptr = counter.index_array();
  }

  Argument table = q.sibling("block_table", inputs.block_table).indices().shape({"requests", "pages"});
  if (inputs.table_rows.given()) {
    params.table_rows =
        q.sibling("table_rows", inputs.table_rows).indices().shape({params.num_requests}, &counter).index_array();
  } else {
    table.shape({params.num_requests, table.size(1)}, &counter);
  }
  if (table.size(1) > kMaxSlots) table.fail_shape("at most ", kMaxSlots, " pages a line");
  params.table = table.index_array(1);
  params.table_line_stride = table.stride(0);
  params.num_table_lines = table.size(0);
}

std::int64_t table_capacity(const IndexerInputs& inputs, const PagedCache& cache) {
  return inputs.block_table.shape[1] * cache.page_size();
}

// `why` says where the width comes from.
template <class T>
OutputRows<T> check_output(const Argument& q, const char* name, const Tensor& tensor, std::int64_t width,
                           const char* why) {
  Argument out = q.sibling(name, tensor).dtype({std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32});
  if (tensor.rank != 2 || out.size(0) != q.size(0) || out.size(1) != width) {
    out.fail_shape("[", q.size(0), ", ", width, "] to match the rows of q and ", why);
  }
  out.contiguous_from(1).disjoint("rows", width);
  return {static_cast<T*>(tensor.data), out.stride(0, width)};
}

// Whether two [rows, k] outputs of 4-byte elements are known to overlap. Column slices of one buffer do not.
template <class A, class B>
bool overlap(const OutputRows<A>& a, const OutputRows<B>& b, std::int64_t rows, int k) {
  if (a.data == nullptr || b.data == nullptr || rows == 0) return false;
  const std::int64_t distance =
      std::abs(reinterpret_cast<std::intptr_t>(a.data) - reinterpret_cast<std::intptr_t>(b.data)) / 4;
  if (a.row_stride != b.row_stride) return distance < k;
  const std::int64_t row = distance / a.row_stride;
  const std::int64_t column = distance % a.row_stride;
  return (row < rows && column < k) || (row + 1 < rows && a.row_stride - column < k);
}

void check_q_indptr_values(const char* call, const IndexerParams& params) {
  std::int64_t previous = 0;
  for (int i = 0; i <= params.num_requests; ++i) {
    const std::int64_t row = params.q_indptr[i];
    if (row < previous || row > params.num_rows) {
      fail(call, "q_indptr[", i, "] is row ", row, ", expected ", previous, " to ", params.num_rows,
           " so that it never falls and stays within q");
    }
    previous = row;
  }
}

void check_row_values(const char* call, const IndexerParams& params, int row) {
  const std::int64_t length = params.seq_lens[row];
  if (length < 0 || length > params.max_length) {
    fail(call, "row ", row, ": seq_lens[", row, "] is ", length, ", expected 0 to ", params.max_length);
  }
  if (length == 0) return;

  const int request = params.request(row);
  const std::int64_t line = params.table_rows.data != nullptr ? params.table_rows[request] : request;
  if (line < 0 || line >= params.num_table_lines) {
    fail(call, "row ", row, ": table_rows[", request, "] is ", line, ", expected one of block_table's ",
         params.num_table_lines, " lines");
  }
  const IndexArray pages = params.table_line(row).pages;
  for (int i = 0; i <= params.cache.page_of(static_cast<int>(length) - 1); ++i) {
    if (pages[i] < 0 || pages[i] >= params.cache.num_pages) {
      fail(call, "row ", row, ": block_table[", line, ", ", i, "] is ", pages[i], ", expected one of the cache's ",
           params.cache.num_pages, " pages");
    }
  }
}

}  // namespace

IndexerParams check_inputs(const char* call, const IndexerInputs& inputs) {
  IndexerParams params;
  Argument q(call, "q", inputs.q);
  check_query(q, params);
  params.cache = check_cache(q.sibling("cache", inputs.cache));
  check_weights(q, inputs.weights, params);
  params.seq_lens = q.sibling("seq_lens", inputs.seq_lens).indices().shape_or_column({q.size(0)}, &q).index_array();
  check_paging(q, inputs, params);

  const std::int64_t hint = inputs.max_seq_len.value_or(kMaxRowLength);
  if (hint < 0) fail(call, "max_seq_len is ", hint, ", expected 0 or more");
  params.max_length = static_cast<int>(std::min<std::int64_t>(table_capacity(inputs, params.cache), kMaxRowLength));
  params.expected_length = static_cast<int>(std::min<std::int64_t>(hint, params.max_length));
  return params;
}

TopkParams check_topk_outputs(const char* call, const IndexerInputs& inputs, int k, const TopkOutputs& outputs) {
  const Argument q(call, "q", inputs.q);
  TopkParams topk;
  topk.k = k;
  topk.slots = check_output<std::int32_t>(q, "out", outputs.out, k, "k");
  if (outputs.out_positions.given()) {
    topk.positions = check_output<std::int32_t>(q, "out_positions", outputs.out_positions, k, "k");
  }
  if (outputs.out_scores.given()) topk.scores = check_output<float>(q, "out_scores", outputs.out_scores, k, "k");

  const auto check_apart = [&](const auto& a, const auto& b, const char* names) {
    if (overlap(a, b, q.size(0), k)) fail(call, names, " overlap, expected separate memory");
  };
  check_apart(topk.slots, topk.positions, "out and out_positions");
  check_apart(topk.slots, topk.scores, "out and out_scores");
  check_apart(topk.positions, topk.scores, "out_positions and out_scores");
  return topk;
}

ScoresParams check_scores_output(const char* call, const IndexerInputs& inputs, const Tensor& out, bool clean,
                                 IndexerParams& params) {
  const std::int64_t width = inputs.max_seq_len.value_or(table_capacity(inputs, params.cache));
  const char* const why = inputs.max_seq_len ? "max_seq_len" : "the keys that a line of block_table holds";
  params.max_length = params.expected_length;
  return {check_output<float>(Argument(call, "q", inputs.q), "out", out, width, why), width, clean};
}

void check_values(const char* call, const IndexerInputs& inputs, IndexerParams params, const Context& context) {
  HostMirror host(context);
  params.seq_lens.data = host.data(inputs.seq_lens);
  params.table.data = host.data(inputs.block_table);
  params.q_indptr.data = host.data(inputs.q_indptr);
  params.table_rows.data = host.data(inputs.table_rows);

  int first_row = 0;
  int end_row = params.num_rows;
  if (inputs.q_indptr.given()) {
    check_q_indptr_values(call, params);
    first_row = static_cast<int>(params.q_indptr[0]);
    end_row = static_cast<int>(params.q_indptr[params.num_requests]);
  }
  for (int row = first_row; row < end_row; ++row) check_row_values(call, params, row);
}

}  // namespace kvsieve
