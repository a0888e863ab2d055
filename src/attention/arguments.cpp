#include "attention/arguments.h"

#include <algorithm>

#include "attention/vector_checks.h"
#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/value_checks.h"
#include "formats/token_checks.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr int kMergeStep = 4;  // the values that a GPU thread merges at once
constexpr ToldFormat kUntold{.format = std::nullopt, .keyword = nullptr};

void check_keys(const Argument& q_nope, const AttentionInputs& inputs, AttentionParams& params) {
  const Argument ckv = check_cache_dtype(q_nope, "ckv", inputs.ckv);
  if (!is_packed(inputs.ckv.dtype)) {  // then this call needs the rope values
    q_nope.sibling("q_pe", inputs.q_pe).dtype({params.dtype});
    q_nope.sibling("kpe", inputs.kpe).dtype({params.dtype});
  }
  const TokenCache cache = check_cache(params.format, q_nope, inputs.q_pe, ckv, kUntold, "kpe", inputs.kpe);
  params.keys = {cache.values, cache.rest};
  params.num_pages = static_cast<int>(ckv.size(0));
  params.page_size = static_cast<int>(ckv.size(1));
}

// Returns the argument that says how many requests there are.
Argument check_requests(const Argument& q_nope, const AttentionInputs& inputs, AttentionParams& params) {
  if (!inputs.q_indptr.given()) {
    params.num_requests = q_nope.count(0, kMaxRequests, "rows unless q_indptr is given");
    return q_nope;
  }
  const Argument indptr = check_indptr(q_nope, "q_indptr", inputs.q_indptr, kMaxRequests);
  params.num_requests = static_cast<int>(indptr.size(0) - 1);
  params.q_indptr = indptr.index_array();
  return indptr;
}

void check_page_ids(const Argument& q_nope, const AttentionInputs& inputs, AttentionParams& params) {
  const char* const call = q_nope.call();
  const Argument counter = check_requests(q_nope, inputs, params);
  const Argument pages = q_nope.sibling("kv_indices", inputs.kv_indices).indices();
  if (inputs.kv_indptr.given()) {
    Argument indptr = q_nope.sibling("kv_indptr", inputs.kv_indptr).indices();
    params.kv_indptr = indptr.shape({params.num_requests + 1}, &counter).index_array();
    if (inputs.kv_indices.rank != 1) pages.fail_shape("[pages], or a block table and no kv_indptr");
    if (inputs.table_rows.given()) fail(call, "got table_rows and kv_indptr, expected at most one of them");
    if (!inputs.kv_lens.given() && params.page_size > 1) {
      fail(call, "got a list of pages of ", params.page_size, " keys without kv_lens, expected each request's length");
    }
  } else {
    if (inputs.kv_indices.rank != 2) pages.fail_shape("a block table [requests, pages], or a list and kv_indptr");
    const BlockTable table = check_block_table(pages, inputs.table_rows, params.num_requests, counter);
    if (!inputs.kv_lens.given()) fail(call, "got a block table without kv_lens, expected each request's length");
    params.table_rows = table.table_rows;
    params.table_line_stride = table.stride;
    params.num_table_lines = table.num_lines;
  }
  const int last_dim = inputs.kv_indices.rank - 1;
  params.kv_indices = pages.index_array(last_dim);
  params.num_indices = pages.count(last_dim, kMaxSlots, "page ids in its last dimension");
  params.kv_lens = counter.optional_indices("kv_lens", inputs.kv_lens, params.num_requests);
}

void check_indptr_values(const char* call, const char* name, const IndexArray& indptr, int num_requests, int most) {
  if (indptr.data == nullptr) return;
  std::int64_t previous = 0;
  for (int i = 0; i <= num_requests; ++i) {
    if (indptr[i] < previous || indptr[i] > most) {
      fail(call, "request ", std::max(i - 1, 0), ": ", name, "[", i, "] is ", indptr[i], ", expected ", previous,
           " to ", most);
    }
    previous = indptr[i];
  }
}

// After check_indptr_values has passed kv_indptr.
void check_request_values(const char* call, const AttentionParams& params, int index) {
  const bool is_listed = params.kv_indptr.data != nullptr;
  const std::int64_t first = is_listed ? params.kv_indptr[index] : 0;
  const std::int64_t held = (is_listed ? params.kv_indptr[index + 1] - first : params.num_indices) * params.page_size;
  std::int64_t length = held;
  if (params.kv_lens.data != nullptr) {
    length =
        check_element(call, "request", "kv_lens", params.kv_lens, index, lesser<std::int64_t>(held, kMaxRowLength));
  } else if (held > kMaxRowLength) {
    fail(call, "request ", index, ": its pages hold ", held, " keys, expected at most ", kMaxRowLength);
  }
  if (length == 0) return;

  std::int64_t line = index;
  if (params.table_rows.data != nullptr) {
    line = check_element(call, "request", "table_rows", params.table_rows, index, params.num_table_lines - 1);
  }
  const IndexArray pages = params.kv_indices.shifted(params.request(index).first_page);
  for (std::int64_t i = 0; i * params.page_size < length; ++i) {
    if (pages[i] >= 0 && pages[i] < params.num_pages) continue;
    fail(call, "request ", index, ": kv_indices[", is_listed ? "" : std::to_string(line) + ", ", first + i, "] is ",
         pages[i], ", expected one of the cache's ", params.num_pages, " pages");
  }
}

}  // namespace

AttentionParams check_attention(const char* call, const AttentionInputs& inputs, const AttentionOutputs& outputs) {
  AttentionParams params;
  Argument q_nope(call, "q_nope", inputs.q_nope);
  check_queries(q_nope, inputs.q_pe, inputs.ckv, kUntold, params);
  check_keys(q_nope, inputs, params);
  check_page_ids(q_nope, inputs, params);

  params.scale_log2 = check_scale(call, inputs.sm_scale);
  params.lse_unit = lse_unit(inputs.natural_lse);
  params.causal = inputs.causal;
  params.batch_invariant = inputs.batch_invariant;
  check_results(q_nope, outputs, params);
  return params;
}

MergeParams check_merge(const char* call, const MergeInputs& inputs, const AttentionOutputs& outputs) {
  Argument v(call, "v", inputs.v);
  v.floats().shape({"rows", "states", "heads", "dim"});
  check_query_count(v, v.size(0), v.size(2));
  if (v.size(1) > kMaxStates) v.fail_shape("at most ", kMaxStates, " states");
  if (v.size(3) < 1 || v.size(3) > kMaxMergeDim || v.size(3) % kMergeStep != 0) {
    v.fail_shape("a last dimension of ", kMergeStep, " to ", kMaxMergeDim, " that is a multiple of ", kMergeStep);
  }
  const int cuda_alignment = kMergeStep * v.element_bytes();
  check_layout(v, cuda_alignment);

  MergeParams params{.num_rows = static_cast<int>(v.size(0)),
                     .num_states = static_cast<int>(v.size(1)),
                     .num_heads = static_cast<int>(v.size(2)),
                     .dim = static_cast<int>(v.size(3)),
                     .dtype = inputs.v.dtype,
                     .values = inputs.v.data,
                     .values_row_stride = v.stride(0),
                     .values_state_stride = v.stride(1),
                     .values_head_stride = v.stride(2),
                     .lses = {},
                     .lse_unit = lse_unit(inputs.natural_lse),
                     .out_lse = {}};

  Argument s = v.sibling("s", inputs.s).dtype({DType::kFloat32});
  s.shape({params.num_rows, params.num_states, params.num_heads}, &v);
  params.lses = vectors_of<const float>(s, 2);
  params.lses_state_stride = s.stride(1);

  const Argument out = check_out(v, outputs.out, params.num_rows, params.num_heads, params.dim, cuda_alignment);
  params.out = outputs.out.data;
  params.out_row_stride = out.stride(0);
  params.out_head_stride = out.stride(1);
  params.out_lse = check_statistic(v, "lse", outputs.lse, params.num_rows, params.num_heads);
  return params;
}

void check_values(const char* call, const AttentionInputs& inputs, AttentionParams params, const Context& context) {
  HostMirror host(context);
  params.q_indptr.data = host.data(inputs.q_indptr);
  params.kv_indptr.data = host.data(inputs.kv_indptr);
  params.kv_indices.data = host.data(inputs.kv_indices);
  params.kv_lens.data = host.data(inputs.kv_lens);
  params.table_rows.data = host.data(inputs.table_rows);

  check_indptr_values(call, "q_indptr", params.q_indptr, params.num_requests, params.num_rows);
  check_indptr_values(call, "kv_indptr", params.kv_indptr, params.num_requests, params.num_indices);
  for (int index = 0; index < params.num_requests; ++index) {
    if (params.request(index).num_rows > 0) check_request_values(call, params, index);
  }
}

}  // namespace kvsieve
