#include "prepare/arguments.h"

#include <bit>
#include <cmath>

#include "base/checks.h"
#include "base/overlap.h"
#include "formats/cache_checks.h"
#include "formats/token_checks.h"

namespace kvsieve {
namespace {

constexpr int kMaxStateTokens = 1 << 16;

const float* check_parameter(Argument parameter, std::initializer_list<Size> shape) {
  parameter.dtype({DType::kFloat32}).shape(shape).contiguous_from(0);
  return static_cast<const float*>(parameter.tensor().data);
}

template <class T>
T* check_head_output(const Argument& source, const char* name, const Tensor& tensor, DType dtype) {
  source.sibling(name, tensor)
      .dtype({dtype})
      .shape_or_column({source.size(0), source.size(1)}, &source)
      .contiguous_from(0);
  return static_cast<T*>(tensor.data);
}

PrepareQueryParams check_queries(Argument q, const QueryInputs& inputs, const PreparedQueries& out) {
  q.floats().shape({"rows", "heads", kVectorDim}).contiguous_from(2);
  if (q.on_cuda()) q.aligned(kCudaVectorAlignment, 2);
  if (inputs.tokens_per_key != 1 && inputs.tokens_per_key != kCompressionRatio) {
    fail(q.call(), "tokens_per_key is ", inputs.tokens_per_key, ", expected 1 or ", kCompressionRatio);
  }
  const double usual_scale = 1 / std::sqrt(static_cast<double>(kVectorDim) * static_cast<double>(q.size(1)));
  PrepareQueryParams params{
      .num_queries = count_heads(q),
      .num_heads = static_cast<int>(q.size(1)),
      .q = head_values(q),
      .weights = head_values(q.sibling("weights", inputs.weights).floats().shape_or_column({q.size(0), q.size(1)}, &q)),
      .weight_scale = check_finite(q.call(), "weight_scale", inputs.weight_scale.value_or(usual_scale)),
      .rounding = inputs.rounding,
      .ratio_shift = std::countr_zero(static_cast<unsigned>(inputs.tokens_per_key))};

  const KeyFormat format = out.q_scales.given() ? KeyFormats::kId<Fp4Key> : KeyFormats::kId<Fp8Key>;
  Argument values = q.sibling("out.q", out.q);
  check_value_dtype(values, format).shape({q.size(0), q.size(1), value_bytes(format)}, &q).contiguous_from(0);
  if (q.on_cuda()) values.aligned(kCudaVectorAlignment, 0);
  params.out_q = static_cast<std::uint8_t*>(out.q.data);
  if (has_block_scales(format)) {
    params.out_scales = check_head_output<std::uint32_t>(q, "out.q_scales", out.q_scales, DType::kInt32);
  }
  params.out_weights = check_head_output<float>(q, "out.weights", out.weights, DType::kFloat32);
  q.sibling("out.seq_lens", out.seq_lens).dtype({DType::kInt32}).shape({q.size(0)}, &q).contiguous_from(0);
  params.out_seq_lens = static_cast<std::int32_t*>(out.seq_lens.data);
  return params;
}

CompressorParams check_compressor(const Argument& keys, const Compressor& compressor, const KeyPaging& batch) {
  Argument state = keys.sibling("state", compressor.state);
  state.dtype({keys.tensor().dtype}).shape({"lines", "tokens", kTokenValues});
  const std::int64_t tokens = state.size(1);
  if (tokens < kPooledTokens || tokens > kMaxStateTokens || !std::has_single_bit(static_cast<unsigned>(tokens))) {
    state.fail_shape("a number of tokens that is a power of two from ", kPooledTokens, " to ", kMaxStateTokens);
  }
  state.contiguous_from(1).disjoint("lines", tokens * kTokenValues);

  NearIndices lines = batch.table.table_rows;
  if (compressor.state_rows.given()) {
    lines = near_indices(keys.sibling("state_rows", compressor.state_rows).indices().shape({batch.num_requests}));
  } else if (!lines.is_given() && state.size(0) < batch.num_requests) {
    state.fail_shape("a line for each of the ", batch.num_requests, " requests, or else state_rows");
  }
  NearIndices prefix_lens;
  if (compressor.prefix_lens.given()) {
    prefix_lens =
        near_indices(keys.sibling("prefix_lens", compressor.prefix_lens).indices().shape({batch.num_requests}));
  }
  return {.position_bias = check_parameter(keys.sibling("position_bias", compressor.position_bias),
                                           {kCompressionRatio, kGatesOffset}),
          .state = static_cast<char*>(compressor.state.data),
          .state_line_bytes = step_bytes(state, 0),
          .num_state_lines = line_count(state.size(0)),
          .state_tokens = static_cast<int>(tokens),
          .second_half_tokens = static_cast<int>(tokens) - kCompressionRatio,
          .note_offset_bytes = static_cast<int>((tokens - 1) * kTokenValues + kVectorDim) * state.element_bytes(),
          .state_rows = lines,
          .prefix_lens = prefix_lens};
}

PrepareKeyParams check_keys(Argument keys, const KeyInputs& inputs) {
  keys.floats().shape({"rows", inputs.compressor ? kTokenValues : kVectorDim}).contiguous_from(1);
  if (keys.size(0) > kMaxQueries) keys.fail_shape("at most ", kMaxQueries, " rows");
  const Argument pool = keys.sibling("cache", inputs.cache);
  const PagedCache cache = check_cache(pool, inputs.layout);
  if (key_dim(cache.format) != kVectorDim) pool.fail_shape("keys of ", kVectorDim, " values; store_keys takes others");
  PrepareKeyParams params{.cache = cache,
                          .batch = check_placement(keys, placement_of(inputs), cache.page_size()),
                          .keys = static_cast<const char*>(inputs.keys.data),
                          .row_bytes = step_bytes(keys, 0),
                          .norm_weight = check_parameter(keys.sibling("norm.weight", inputs.norm.weight), {kVectorDim}),
                          .eps = check_eps(keys.call(), inputs.norm.eps),
                          .rounding = inputs.rounding,
                          .compressor = {}};
  if (inputs.norm.bias.given()) {
    params.norm_bias = check_parameter(keys.sibling("norm.bias", inputs.norm.bias), {kVectorDim});
  }
  if (inputs.compressor && inputs.slots.given()) fail(keys.call(), "got slots and a compressor, expected block_table");
  if (inputs.compressor) params.compressor = check_compressor(keys, *inputs.compressor, params.batch);
  return params;
}

// The rows of a call without keys.
KeyPaging check_rows(const Argument& q, const Tensor& q_indptr) {
  KeyPaging batch;
  batch.num_rows = batch.num_requests = static_cast<int>(q.size(0));
  if (!q_indptr.given()) return batch;
  const Argument indptr = check_indptr(q, "q_indptr", q_indptr, kMaxQueries);
  batch.num_requests = static_cast<int>(indptr.size(0) - 1);
  batch.q_indptr = near_indices(indptr);
  return batch;
}

void check_tensors_apart(const PrepareCall& call) {
  static const QueryInputs kNoQueries;
  static const PreparedQueries kNoOutputs;
  static const KeyInputs kNoKeys;
  static const Compressor kNoCompressor;
  const QueryInputs& queries = call.queries != nullptr ? *call.queries : kNoQueries;
  const PreparedQueries& out = call.out != nullptr ? *call.out : kNoOutputs;
  const KeyInputs& keys = call.keys != nullptr ? *call.keys : kNoKeys;
  const Compressor& compressor = keys.compressor ? *keys.compressor : kNoCompressor;
  check_apart(call.name,
              {{"out.q", out.q},
               {"out.q_scales", out.q_scales},
               {"out.weights", out.weights},
               {"out.seq_lens", out.seq_lens},
               {"cache", keys.cache},
               {"state", compressor.state}},
              {{"positions", call.positions},
               {"rotation.table", call.rotation.table},
               {"q", queries.q},
               {"weights", queries.weights},
               {"keys", keys.keys},
               {"q_indptr", call.keys != nullptr ? keys.q_indptr : queries.q_indptr},
               {"block_table", keys.block_table},
               {"table_rows", keys.table_rows},
               {"slots", keys.slots},
               {"norm.weight", keys.norm.weight},
               {"norm.bias", keys.norm.bias},
               {"position_bias", compressor.position_bias},
               {"state_rows", compressor.state_rows},
               {"prefix_lens", compressor.prefix_lens}});
}

}  // namespace

PrepareParams check_arguments(const PrepareCall& call) {
  const bool has_queries = call.queries != nullptr;
  const Argument first(call.name, has_queries ? "q" : "keys", has_queries ? call.queries->q : call.keys->keys);
  PrepareParams params;
  params.dtype = first.tensor().dtype;
  if (has_queries) params.queries = check_queries(first, *call.queries, *call.out);
  if (call.keys != nullptr) {
    Argument keys = first.sibling("keys", call.keys->keys);
    params.keys = check_keys(keys, *call.keys);
    keys.dtype({params.dtype}).shape({first.size(0), keys.size(1)}, &first);
  } else {
    params.keys.batch = check_rows(first, call.queries->q_indptr);
  }
  params.rotation = check_rotation(first, call.positions, "rotation.table", call.rotation);
  check_tensors_apart(call);
  return params;
}

ScaleWeightsParams check_scale_weights(const char* call, const Tensor& weights, double weight_scale,
                                       const Tensor& q_scales, const Tensor& out) {
  const Argument first = Argument(call, "weights", weights).floats().shape_or_column({"rows", "heads"});
  return {.count = count_heads(first),
          .num_heads = static_cast<int>(first.size(1)),
          .weights = head_values(first),
          .q_scales = head_values(
              first.sibling("q_scales", q_scales).floats().shape_or_column({first.size(0), first.size(1)}, &first)),
          .weight_scale = check_finite(call, "weight_scale", weight_scale),
          .out = check_head_output<float>(first, "out", out, DType::kFloat32)};
}

}  // namespace kvsieve
