#include "prepare/arguments.h"

#include <cmath>

#include "base/checks.h"
#include "base/overlap.h"
#include "formats/cache_checks.h"
#include "formats/token_checks.h"

namespace kvsieve {
namespace {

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
  const double usual_scale = 1 / std::sqrt(static_cast<double>(kVectorDim) * static_cast<double>(q.size(1)));
  PrepareQueryParams params{
      .num_queries = count_heads(q),
      .num_heads = static_cast<int>(q.size(1)),
      .q = head_values(q),
      .weights = head_values(q.sibling("weights", inputs.weights).floats().shape_or_column({q.size(0), q.size(1)}, &q)),
      .weight_scale = check_finite(q.call(), "weight_scale", inputs.weight_scale.value_or(usual_scale)),
      .rounding = inputs.rounding,
      .ratio_shift = check_tokens_per_key(q.call(), inputs.tokens_per_key)};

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

PrepareKeyParams check_keys(Argument keys, const KeyInputs& inputs) {
  keys.floats().shape({"rows", inputs.compressor ? kIndexerPooling.token_values() : kVectorDim}).contiguous_from(1);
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
  if (!inputs.compressor) return params;
  static_cast<void>(keys.sibling("position_bias", inputs.compressor->position_bias));  // it must be given
  params.compressor = check_compressor(keys, *inputs.compressor, kIndexerPooling, params.batch);
  return params;
}

V41Options check_v41_options(const PrepareCall& call) {
  V41Options options{.rounds = call.rotation.v41_rounding};
  if (options.rounds && call.rotation.hadamard) fail(call.name, "got v41_rounding and hadamard, expected at most one");
  if (call.keys == nullptr) return options;
  const std::optional<std::int64_t> ratio = call.keys->tokens_per_key;
  if (!call.keys->compressor) {
    options.key_shift = check_tokens_per_key(call.name, ratio.value_or(1));
  } else if (options.rounds) {
    fail(call.name, "got v41_rounding and a compressor, expected keys from the result of prepare_latents");
  } else if (ratio && *ratio != kCompressionRatio) {
    fail(call.name, "tokens_per_key is ", *ratio, ", expected ", kCompressionRatio, " with a compressor");
  }
  return options;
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
  params.v41 = check_v41_options(call);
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
