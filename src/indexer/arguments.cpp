#include "indexer/arguments.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <type_traits>

#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/value_checks.h"
#include "formats/cache_checks.h"
#include "indexer/candidates/tables.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr int kCudaQueryAlignment = 16;

// If no format has the width of q, it is the first with its codes, whose shape the error then names.
KeyFormat query_format(const Argument& q, const Tensor& q_scales) {
  const DType dtype = q.tensor().dtype;
  const auto has_codes = [&]<class Format>(Format) {
    return Format::kHasBlockScales ? q_scales.given() : !q_scales.given() && Format::Code::kDType == dtype;
  };
  const auto fits = [&]<class Format>(Format format) {
    return has_codes(format) && q.tensor().rank == 3 && q.size(2) == Format::kValueBytes;
  };
  if (const auto format = KeyFormats::find(fits)) return *format;
  if (const auto format = KeyFormats::find(has_codes)) return *format;
  fail<TypeError>(q.call(), "q has dtype ", name(dtype), ", expected ", name(E4m3::kDType), " or ",
                  name(E4m3Fnuz::kDType), ", or FP4 values together with their scales, for keys with scales");
}

// Follows the check of its dtype.
void check_query_vectors(Argument& q, int width, IndexerParams& params) {
  q.shape({"rows", "heads", width});
  if (q.size(1) < 1 || q.size(1) > kMaxHeads) q.fail_shape("1 to ", kMaxHeads, " heads");
  q.contiguous_from(2);
  if (q.on_cuda()) q.aligned(kCudaQueryAlignment, 2);

  params.num_rows = q.count(0, kMaxRows, "rows");
  params.num_heads = static_cast<int>(q.size(1));
  params.q = static_cast<const std::uint8_t*>(q.tensor().data);
  params.q_head_stride_bytes = q.stride(1, width) * q.element_bytes();
  params.q_row_stride_bytes = q.stride(0, params.num_heads * q.stride(1, width)) * q.element_bytes();
}

void check_unscaled_query(Argument& q, const Tensor& q_scales, const AnyCache& keys, IndexerParams& params) {
  params.cache = keys.pages;
  params.unscaled = keys.unscaled;
  q.dtype({params.unscaled.is_bfloat16 ? DType::kBFloat16 : DType::kFloat8E4M3});
  if (q_scales.given()) fail(q.call(), "q has scales, expected none for keys without scales");
  check_query_vectors(q, params.unscaled.dim, params);
}

KeyFormat check_query(Argument& q, const Tensor& q_scales, IndexerParams& params) {
  const KeyFormat format = query_format(q, q_scales);
  check_query_vectors(check_value_dtype(q, format), value_bytes(format), params);
  if (has_block_scales(format)) {
    const Argument scales =
        q.sibling("q_scales", q_scales).dtype({DType::kInt32}).shape_or_column({q.size(0), q.size(1)}, &q);
    params.q_scales = static_cast<const std::uint32_t*>(q_scales.data);
    params.q_scales_row_stride = scales.stride(0, params.num_heads);
    params.q_scales_head_stride = scales.stride(1, 1);
  }
  return format;
}

void check_weights(const Argument& q, const Tensor& tensor, IndexerParams& params) {
  if (!tensor.given()) return;
  const Argument weights = q.sibling("weights", tensor).floats().shape_or_column({q.size(0), q.size(1)}, &q);
  params.weights = tensor.data;
  params.weights_dtype = tensor.dtype;
  params.weights_row_stride = weights.stride(0, params.num_heads);
  params.weights_head_stride = weights.stride(1, 1);
}

PagedCache check_cache_format(const Argument& cache, CacheLayout layout, KeyFormat format) {
  PagedCache pages = check_cache(cache, layout);
  if (key_bytes(pages.format) != key_bytes(format)) {
    cache.fail_shape("keys of ", key_bytes(format), " bytes to match q, which is ",
                     KeyFormats::get(format, []<class Format>(Format) { return Format::kName; }));
  }
  pages.format = format;
  return pages;
}

// Follows the setting of max_length.
void check_max_seq_len(const char* call, std::optional<std::int64_t> max_seq_len, IndexerParams& params) {
  const std::int64_t hint = max_seq_len.value_or(kMaxRowLength);
  if (hint < 0) fail(call, "max_seq_len is ", hint, ", expected 0 or more");
  params.expected_length = static_cast<int>(std::min<std::int64_t>(hint, params.max_length));
  params.has_hint = max_seq_len.has_value();
}

Paging paging_of(const IndexerInputs& inputs) {
  return {"q_indptr", inputs.q_indptr, inputs.block_table, inputs.table_rows};
}

template <class T>
OutputRows<T> check_output(const Argument& q, const char* name, const Tensor& tensor, std::int64_t width,
                           const char* why) {
  const DType dtype = std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32;
  return {static_cast<T*>(tensor.data), check_output_rows(q, name, tensor, dtype, width, why)};
}

TopkParams check_picks(const Argument& q, int k, const TopkOutputs& outputs) {
  TopkParams topk;
  topk.k = k;
  topk.slots = check_output<std::int32_t>(q, "out", outputs.out, k, "k");
  if (outputs.out_positions.given()) {
    topk.positions = check_output<std::int32_t>(q, "out_positions", outputs.out_positions, k, "k");
  }
  if (outputs.out_scores.given()) topk.scores = check_output<float>(q, "out_scores", outputs.out_scores, k, "k");
  return topk;
}

// The output is `full_width` wide, for the reason `why`, unless there is a max_seq_len.
ScoresParams check_scores(const Argument& q, const Tensor& out, bool clean, std::optional<std::int64_t> max_seq_len,
                          std::int64_t full_width, const char* why, IndexerParams& params) {
  const std::int64_t width = max_seq_len.value_or(full_width);
  params.max_length = params.expected_length;
  return {.scores = check_output<float>(q, "out", out, width, max_seq_len ? "max_seq_len" : why),
          .width = width,
          .clean = clean};
}

CandidateBlocks check_blocks(Argument blocks, const Argument& q, std::int64_t size) {
  blocks.shape({q.size(0), "n"}, &q);
  if (blocks.size(1) < 1 || blocks.size(1) > kMaxCandidates)
    blocks.fail_shape("1 to ", kMaxCandidates, " blocks a row");
  return {static_cast<int>(blocks.size(1)), check_candidate_shift(q.call(), size)};
}

GivenCandidates check_given_candidates(const char* call, const IndexerInputs& inputs) {
  if (!inputs.candidates.given()) return {};
  const Argument q(call, "q", inputs.q);
  const Argument blocks = q.sibling("candidates", inputs.candidates).indices();
  return {check_blocks(blocks, q, inputs.candidate_size), {blocks.index_array(1), blocks.stride(0)}};
}

WantedCandidates check_wanted_candidates(const char* call, const IndexerInputs& inputs, const Tensor& out) {
  if (!out.given()) return {};
  const Argument q(call, "q", inputs.q);
  const CandidateBlocks blocks =
      check_blocks(q.sibling("out_candidates", out).dtype({DType::kInt32}), q, inputs.candidate_size);
  return {blocks, check_output<std::int32_t>(q, "out_candidates", out, blocks.count, "n")};
}

// Every page has passed check_values, so only NaN can have kept a long row from picking.
template <class LengthOf>
void check_long_rows_picked(const char* call, const Tensor& out, HostMirror& host, LengthOf length_of) {
  const auto* picks = static_cast<const std::int32_t*>(host.data(out));
  const std::int64_t k = out.shape[1];
  for (int row = 0; row < out.shape[0]; ++row, picks += out.strides[0]) {
    if (std::any_of(picks, picks + k, [](int pick) { return pick != -1; }) || length_of(row) <= k) continue;
    fail(call, "row ", row, ": all of its scores are NaN, expected finite values in its query, weights and keys");
  }
}

}  // namespace

IndexerParams check_inputs(const char* call, const IndexerInputs& inputs, const char* lengths_name) {
  IndexerParams params;
  Argument q(call, "q", inputs.q);
  const Argument cache = q.sibling("cache", inputs.cache);
  if (is_unscaled_cache(inputs.cache)) {
    check_unscaled_query(q, inputs.q_scales, check_any_cache(cache, inputs.layout), params);
  } else {
    params.cache = check_cache_format(cache, inputs.layout, check_query(q, inputs.q_scales, params));
  }
  check_weights(q, inputs.weights, params);
  params.seq_lens = q.sibling_indices(lengths_name, inputs.seq_lens, q.size(0));
  check_paging(q, paging_of(inputs), params);
  check_max_seq_len(call, inputs.max_seq_len, params);
  return params;
}

IndexerParams check_inputs(const char* call, const FlatIndexerInputs& inputs) {
  IndexerParams params;
  Argument q(call, "q", inputs.q);
  const Argument keys = q.sibling("keys", inputs.keys);
  if (inputs.scales.given()) {
    const KeyFormat format = check_query(q, inputs.q_scales, params);
    params.cache = check_flat_keys(keys, q.sibling("scales", inputs.scales), format);
  } else {
    check_unscaled_query(q, inputs.q_scales, check_unscaled_flat_keys(keys), params);
  }
  check_weights(q, inputs.weights, params);
  params.starts = q.sibling_indices("starts", inputs.starts, q.size(0));
  params.seq_lens = q.sibling_indices("ends", inputs.ends, q.size(0));
  params.num_requests = params.num_rows;
  params.max_length = std::min(params.cache.num_pages, kMaxRowLength);
  check_max_seq_len(call, inputs.max_seq_len, params);
  return params;
}

TopkParams check_topk_outputs(const char* call, const IndexerInputs& inputs, int k, const TopkOutputs& outputs) {
  return check_picks(Argument(call, "q", inputs.q), k, outputs);
}

TopkParams check_topk_outputs(const char* call, const FlatIndexerInputs& inputs, int k,
                              const FlatTopkOutputs& outputs) {
  const Argument q(call, "q", inputs.q);
  TopkParams topk = check_picks(q, k, {.out = outputs.out, .out_scores = outputs.out_scores});
  topk.offsets = q.optional_indices("offsets", inputs.offsets, q.size(0));
  return topk;
}

PrefixOrder check_prefix_order(const char* call, const IndexerInputs& inputs, std::int64_t num_requests) {
  if (!inputs.prefix_groups.given()) return {};
  const Argument q(call, "q", inputs.q);
  const Argument order =
      q.sibling("prefix_groups", inputs.prefix_groups).dtype({DType::kInt32}).shape({num_requests, 2});
  if (inputs.q_indptr.given()) return {};  // the rows of a request share their reads already
  return {static_cast<const std::int32_t*>(inputs.prefix_groups.data), order.stride(0), order.stride(1)};
}

int check_candidate_shift(const char* call, std::int64_t size) {
  if (size < 1 || size > kMaxCandidateSize || !std::has_single_bit(static_cast<unsigned>(size))) {
    fail(call, "candidate_size is ", size, ", expected a power of two from 1 to ", kMaxCandidateSize);
  }
  return std::countr_zero(static_cast<unsigned>(size));
}

void check_one_use(const char* call, CandidateBlocks given, CandidateBlocks wanted) {
  if (given.given() && wanted.given()) fail(call, "got candidates and out_candidates, expected at most one of them");
}

KeptEnds check_keep(const char* call, Keep keep, int k) {
  if (keep.first < 0 || keep.last < 0 || keep.first > k - keep.last) {
    fail(call, "keep is (", keep.first, ", ", keep.last, "), expected counts of 0 or more whose sum is at most k, ", k);
  }
  return {static_cast<int>(keep.first), static_cast<int>(keep.last)};
}

void refuse_topk_options(const char* call, const IndexerInputs& inputs) {
  if (inputs.candidates.given()) fail(call, "got candidates, which only index_topk takes");
  if (inputs.keep.first != 0 || inputs.keep.last != 0) fail(call, "got keys to keep, which only index_topk takes");
}

TopkOptions check_options(const char* call, const IndexerInputs& inputs, int k, const TopkOutputs& outputs,
                          int num_requests) {
  check_candidate_shift(call, inputs.candidate_size);
  TopkOptions options{.order = check_prefix_order(call, inputs, num_requests),
                      .given = check_given_candidates(call, inputs),
                      .wanted = check_wanted_candidates(call, inputs, outputs.out_candidates),
                      .keep = check_keep(call, inputs.keep, k)};
  check_one_use(call, options.given, options.wanted);
  const bool has_blocks = options.given.given() || options.wanted.given();
  if (has_blocks && options.keep.given()) fail(call, "got keep and candidate blocks, expected at most one of them");
  if (has_blocks || options.keep.given()) options.order = {};
  return options;
}

ScoresParams check_scores_output(const char* call, const IndexerInputs& inputs, const Tensor& out, bool clean,
                                 IndexerParams& params) {
  refuse_topk_options(call, inputs);
  return check_scores(Argument(call, "q", inputs.q), out, clean, inputs.max_seq_len,
                      inputs.block_table.shape[1] * params.cache.page_size(),
                      "the keys that a line of block_table holds", params);
}

ScoresParams check_scores_output(const char* call, const FlatIndexerInputs& inputs, const Tensor& out, bool clean,
                                 IndexerParams& params) {
  ScoresParams scores = check_scores(Argument(call, "q", inputs.q), out, clean, inputs.max_seq_len,
                                     params.cache.num_pages, "of keys", params);
  scores.own_columns = !inputs.max_seq_len;
  return scores;
}

void check_apart_from_inputs(const char* call, const IndexerInputs& inputs, std::initializer_list<NamedTensor> written,
                             const char* lengths_name) {
  check_apart(call, written,
              {{"q", inputs.q},
               {"q_scales", inputs.q_scales},
               {"cache", inputs.cache},
               {"weights", inputs.weights},
               {lengths_name, inputs.seq_lens},
               {"block_table", inputs.block_table},
               {"q_indptr", inputs.q_indptr},
               {"table_rows", inputs.table_rows},
               {"prefix_groups", inputs.prefix_groups},
               {"candidates", inputs.candidates}});
}

void check_apart_from_inputs(const char* call, const FlatIndexerInputs& inputs,
                             std::initializer_list<NamedTensor> written) {
  check_apart(call, written,
              {{"q", inputs.q},
               {"q_scales", inputs.q_scales},
               {"keys", inputs.keys},
               {"scales", inputs.scales},
               {"weights", inputs.weights},
               {"starts", inputs.starts},
               {"ends", inputs.ends},
               {"offsets", inputs.offsets}});
}

void check_values(const char* call, const IndexerInputs& inputs, IndexerParams params, const Context& context) {
  HostMirror host(context);
  params.seq_lens.data = host.data(inputs.seq_lens);
  mirror_paging(call, paging_of(inputs), host, params);
  GivenCandidates given = check_given_candidates(call, inputs);
  given.lines.first.data = host.data(inputs.candidates);
  const RowRange live = params.live_rows();
  for (int row = live.begin; row < live.end; ++row) {
    const std::int64_t length = check_element(call, "row", "seq_lens", params.seq_lens, row, params.max_length);
    check_pages(call, params, params.request(row), static_cast<int>(length), "row", row);
    for (int i = 0; i < given.count; ++i) {
      const std::int64_t block = given.lines[row][i];
      if (block < -1) fail(call, "row ", row, ": candidates[", row, ", ", i, "] is ", block, ", expected -1 or more");
    }
  }
}

void check_values(const char* call, const FlatIndexerInputs& inputs, IndexerParams params, const Context& context) {
  HostMirror host(context);
  params.starts.data = host.data(inputs.starts);
  params.seq_lens.data = host.data(inputs.ends);
  const std::int64_t num_keys = params.cache.num_pages;
  for (int row = 0; row < params.num_rows; ++row) {
    const std::int64_t start = check_element(call, "row", "starts", params.starts, row, num_keys);
    check_element(call, "row", "ends", params.seq_lens, row, std::min(start + params.max_length, num_keys), start);
  }
}

void check_rows_picked(const char* call, const IndexerInputs& inputs, const Tensor& out, IndexerParams params,
                       const Context& context) {
  HostMirror host(context);
  params.seq_lens.data = host.data(inputs.seq_lens);
  params.q_indptr.data = host.data(inputs.q_indptr);
  GivenCandidates given = check_given_candidates(call, inputs);
  given.lines.first.data = host.data(inputs.candidates);
  check_long_rows_picked(call, out, host, [&](int row) {
    return given.given() ? cpu::seen_blocks(given, row, params.length(row)).num_keys : params.length(row);
  });
}

void check_rows_picked(const char* call, const FlatIndexerInputs& inputs, const Tensor& out, IndexerParams params,
                       const Context& context) {
  HostMirror host(context);
  params.seq_lens.data = host.data(inputs.ends);
  params.starts.data = host.data(inputs.starts);
  check_long_rows_picked(call, out, host, [&](int row) { return params.length(row); });
}

}  // namespace kvsieve
