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

int dim_of(UnscaledKeys unscaled) { return unscaled.given() ? unscaled.dim : kVectorDim; }

// The format that prepare_queries is asked for.
UnscaledKeys unscaled_queries(const PrepareCall& call) {
  const std::optional<DType> dtype = call.queries->unscaled;
  if (!dtype) return {};
  if (*dtype != DType::kBFloat16 && *dtype != DType::kFloat8E4M3)
    fail<TypeError>(call.name, "unscaled is another dtype, expected bfloat16 or E4M3");
  const Tensor& q = call.queries->q;
  const bool is_wide = q.rank == 3 && q.shape[2] == kMaxGivenWidth;
  return {static_cast<std::int16_t>(is_wide ? kMaxGivenWidth : kVectorDim), *dtype == DType::kBFloat16};
}

NormParams check_query_norm(const Argument& q, const Norm& norm, int dim) {
  if (norm.bias.given()) fail(q.call(), "q_norm.bias is given, expected none since the norm is an RMSNorm");
  if (!norm.weight.given()) return {};
  // Few lanes load several weights at once.
  Argument weight = q.sibling("q_norm.weight", norm.weight);
  const float* const values = check_parameter(weight, {dim});
  if (q.on_cuda()) weight.aligned(kCudaVectorAlignment, 0);
  return {values, nullptr, check_eps(q.call(), norm.eps, "q_norm.eps"), norm.unit_offset};
}

PrepareQueryParams check_queries(Argument q, const QueryInputs& inputs, const PreparedQueries& out,
                                 UnscaledKeys unscaled) {
  const int dim = dim_of(unscaled);
  q.floats().shape({"rows", "heads", dim}).contiguous_from(2);
  if (q.on_cuda()) q.aligned(kCudaVectorAlignment, 2);
  const double usual_scale = 1 / std::sqrt(static_cast<double>(dim) * static_cast<double>(q.size(1)));
  PrepareQueryParams params{
      .num_queries = count_heads(q),
      .num_heads = static_cast<int>(q.size(1)),
      .q = head_values(q),
      .weights = head_values(q),
      .norm = check_query_norm(q, inputs.norm, dim),
      .weight_scale = check_finite(q.call(), "weight_scale", inputs.weight_scale.value_or(usual_scale)),
      .rounding = inputs.rounding,
      .ratio_shift = check_tokens_per_key(q.call(), inputs.tokens_per_key)};
  if (inputs.weights.given()) {
    params.weights =
        head_values(q.sibling("weights", inputs.weights).floats().shape_or_column({q.size(0), q.size(1)}, &q));
  }

  const KeyFormat format = out.q_scales.given() ? KeyFormats::kId<Fp4Key> : KeyFormats::kId<Fp8Key>;
  Argument values = q.sibling("out.q", out.q);
  if (unscaled.given()) {
    if (out.q_scales.given()) fail(q.call(), "out.q has scales, expected none for keys without scales");
    values.dtype({unscaled.is_bfloat16 ? DType::kBFloat16 : DType::kFloat8E4M3});
  } else {
    check_value_dtype(values, format);
  }
  values.shape({q.size(0), q.size(1), unscaled.given() ? dim : value_bytes(format)}, &q).contiguous_from(0);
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

AnyCache check_key_cache(const Argument& first, const KeyInputs& inputs) {
  const Argument pool = first.sibling("cache", inputs.cache);
  const AnyCache cache = check_any_cache(pool, inputs.layout);
  if (key_dim(cache.pages.format) != kVectorDim)
    pool.fail_shape("keys of ", kVectorDim, " values; store_keys takes others");
  return cache;
}

// For keys with a compressor.
PoolShape pooling_of(const KeyInputs& inputs, PrepareOptions options) {
  if (!options.pools) return kIndexerPooling;
  return {dim_of(options.unscaled), 1 << options.key_shift, false, inputs.pooling == KeyPooling::kGated};
}

PrepareKeyParams check_keys(Argument keys, const KeyInputs& inputs, const PagedCache& cache, PrepareOptions options) {
  const int dim = dim_of(options.unscaled);
  const PoolShape pooling = pooling_of(inputs, options);
  keys.floats().shape({"rows", inputs.compressor ? pooling.token_values() : dim}).contiguous_from(1);
  if (keys.size(0) > kMaxQueries) keys.fail_shape("at most ", kMaxQueries, " rows");
  PrepareKeyParams params{.cache = cache,
                          .batch = check_placement(keys, placement_of(inputs), cache.page_size()),
                          .keys = static_cast<const char*>(inputs.keys.data),
                          .row_bytes = step_bytes(keys, 0),
                          .norm = {.weight = check_parameter(keys.sibling("norm.weight", inputs.norm.weight), {dim}),
                                   .eps = check_eps(keys.call(), inputs.norm.eps),
                                   .unit_offset = inputs.norm.unit_offset},
                          .rounding = inputs.rounding,
                          .compressor = {}};
  if (inputs.norm.bias.given()) params.norm.bias = check_parameter(keys.sibling("norm.bias", inputs.norm.bias), {dim});
  if (!inputs.compressor) return params;

  const Tensor& position_bias = inputs.compressor->position_bias;
  if (pooling.has_gates) {
    static_cast<void>(keys.sibling("position_bias", position_bias));  // it must be given
  } else if (position_bias.given()) {
    fail(keys.call(), "position_bias is given, expected none for the mean pooling");
  }
  params.compressor = check_compressor(keys, *inputs.compressor, pooling, params.batch);
  if (inputs.pooling == KeyPooling::kGated) {
    params.compressor.token_eps = params.norm.eps;
    params.compressor.centres_tokens = params.norm.bias != nullptr;
  }
  return params;
}

// Returns PrepareOptions::key_shift.
int check_key_shift(const char* call, const KeyInputs& keys) {
  const std::optional<std::int64_t> ratio = keys.tokens_per_key;
  if (keys.pooling != KeyPooling::kOverlapping) {
    if (!keys.compressor) fail<TypeError>(call, "compressor is missing, expected one since pooling is given");
    const int shift = check_tokens_per_key(call, ratio.value_or(kCompressionRatio));
    if (1 << shift < kMinGivenRatio)
      fail(call, "tokens_per_key is ", 1 << shift, ", expected ", kMinGivenRatio, " or more for a pool");
    return shift;
  }
  if (!keys.compressor) return check_tokens_per_key(call, ratio.value_or(1));
  if (ratio && *ratio != kCompressionRatio) {
    fail(call, "tokens_per_key is ", *ratio, ", expected ", kCompressionRatio, " with a compressor");
  }
  return 0;
}

void check_wide(const PrepareCall& call) {
  const Rotation& rotation = call.rotation;
  const auto refuse = [&](bool is_given, const char* name) {
    if (is_given) fail(call.name, "got ", name, ", expected that only for vectors of ", kVectorDim, " values");
  };
  refuse(rotation.hadamard, "rotation.hadamard");
  refuse(rotation.last, "rotation.last");
  refuse(rotation.v41_rounding, "rotation.v41_rounding");
  if (call.keys == nullptr) return;
  refuse(call.keys->norm.bias.given(), "norm.bias");
  refuse(call.keys->pooling == KeyPooling::kGated, "the gated pooling");
}

PrepareOptions check_options(const PrepareCall& call, UnscaledKeys unscaled) {
  const bool has_queries = call.queries != nullptr;
  PrepareOptions options{.rounds = call.rotation.v41_rounding,
                         .lacks_rope = !call.rotation.table.given(),
                         .lacks_weights = has_queries && !call.queries->weights.given(),
                         .normalises_queries = has_queries && call.queries->norm.weight.given(),
                         .has_unit_offset = (has_queries && call.queries->norm.unit_offset) ||
                                            (call.keys != nullptr && call.keys->norm.unit_offset),
                         .unscaled = unscaled};
  if (options.rounds && call.rotation.hadamard) fail(call.name, "got v41_rounding and hadamard, expected at most one");
  if (options.is_wide()) check_wide(call);
  if (call.keys == nullptr) return options;

  if (options.rounds && call.keys->compressor) {
    fail(call.name, "got v41_rounding and a compressor, expected keys from the result of prepare_latents");
  }
  options.key_shift = check_key_shift(call.name, *call.keys);
  options.pools = call.keys->pooling != KeyPooling::kOverlapping;
  if (call.keys->compressor && !options.pools && options.smallest_set() != OptionSet::kNone) {
    fail(call.name,
         "got a compressor without pooling, which is DeepSeek-V4's, expected with it a RoPE table, weights, a cache "
         "with scales, no q_norm and no unit_offset");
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
               {"q_norm.weight", queries.norm.weight},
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
  const AnyCache cache =
      call.keys != nullptr ? check_key_cache(first, *call.keys) : AnyCache{{}, unscaled_queries(call)};
  PrepareParams params;
  params.dtype = first.tensor().dtype;
  params.options = check_options(call, cache.unscaled);
  if (has_queries) params.queries = check_queries(first, *call.queries, *call.out, cache.unscaled);
  if (call.keys != nullptr) {
    Argument keys = first.sibling("keys", call.keys->keys);
    params.keys = check_keys(keys, *call.keys, cache.pages, params.options);
    keys.dtype({params.dtype}).shape({first.size(0), keys.size(1)}, &first);
  } else {
    params.keys.batch = check_rows(first, call.queries->q_indptr);
  }
  params.rotation = params.options.lacks_rope ? RotationParams{.positions = check_positions(first, call.positions),
                                                               .num_positions = kMaxPositions,
                                                               .hadamard = call.rotation.hadamard}
                                              : check_rotation(first, call.positions, "rotation.table", call.rotation);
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
