// The declarations of the preparation calls.
#include "binding/call.h"
#include "kvsieve/prepare.h"

namespace kvsieve::ffi {
namespace {

// What the indexer's three preparation calls start with.
struct Common {
  explicit Common(Call& call)
      : positions(call.indices("positions")),
        rotation{.table = call.optional_input("table"),
                 .interleaved = call.flag("interleaved"),
                 .last = call.flag("last"),
                 .hadamard = call.flag("hadamard")},
        rounding(call.scale_rounding()) {}

  Tensor positions;
  Rotation rotation;
  ScaleRounding rounding;
};

QueryInputs query_inputs(Call& call, const Common& common) {
  return {.q = call.input("q"),
          .weights = call.optional_input("weights"),
          .weight_scale = call.optional_real("weight_scale"),
          .rounding = common.rounding,
          .tokens_per_key = call.integer("tokens_per_key")};
}

PreparedQueries query_outputs(Call& call) {
  return {.q = call.output("out_q"),
          .q_scales = call.optional_output("out_q_scales"),
          .weights = call.output("out_weights"),
          .seq_lens = call.integer_output("out_seq_lens")};
}

std::optional<Compressor> compressor(Call& call) {
  const Compressor given{.position_bias = call.optional_input("position_bias"),
                         .state = call.optional_output("state"),
                         .state_rows = call.optional_indices("state_rows"),
                         .prefix_lens = call.optional_indices("prefix_lens")};
  return given.position_bias.given() || given.state.given() ? std::optional(given) : std::nullopt;
}

Norm key_norm(Call& call) {
  return {.weight = call.input("norm_weight"), .bias = call.optional_input("norm_bias"), .eps = call.real("eps")};
}

KeyInputs key_inputs(Call& call, const Common& common) {
  return {.cache = call.output("cache"),
          .keys = call.input("keys"),
          .block_table = call.optional_indices("block_table"),
          .q_indptr = call.optional_indices("q_indptr"),
          .table_rows = call.optional_indices("table_rows"),
          .norm = key_norm(call),
          .compressor = compressor(call),
          .rounding = common.rounding,
          .layout = call.layout(),
          .slots = call.optional_indices("slots")};
}

Norm query_norm(Call& call) {
  return {.weight = call.optional_input("q_norm_weight"),
          .bias = call.optional_input("q_norm_bias"),
          .eps = call.optional_real("q_eps").value_or(Norm().eps),
          .unit_offset = call.flag("q_unit_offset")};
}

void read_key_options(Call& call, KeyInputs& keys) {
  keys.norm.unit_offset = call.flag("unit_offset");
  const bool is_gated = call.flag("gated_pooling");
  const bool is_mean = call.flag("mean_pooling");
  keys.pooling = is_gated ? KeyPooling::kGated : is_mean ? KeyPooling::kMean : KeyPooling::kOverlapping;
}

void prepare_queries(Call& call) {
  Common common(call);
  QueryInputs queries = query_inputs(call, common);
  const PreparedQueries out = query_outputs(call);
  queries.q_indptr = call.optional_indices("q_indptr");
  common.rotation.v41_rounding = call.flag("v41_rounding");
  queries.norm = query_norm(call);
  if (call.flag("unscaled_bf16")) queries.unscaled = DType::kBFloat16;
  if (call.flag("unscaled_fp8")) queries.unscaled = DType::kFloat8E4M3;
  call.run(kvsieve::prepare_queries, common.positions, common.rotation, queries, out);
}

void prepare_keys(Call& call) {
  Common common(call);
  KeyInputs keys = key_inputs(call, common);
  common.rotation.v41_rounding = call.flag("v41_rounding");
  keys.tokens_per_key = call.optional_integer("tokens_per_key");
  read_key_options(call, keys);
  call.run(kvsieve::prepare_keys, common.positions, common.rotation, keys);
}

void prepare_step(Call& call) {
  Common common(call);
  QueryInputs queries = query_inputs(call, common);
  const PreparedQueries out = query_outputs(call);
  KeyInputs keys = key_inputs(call, common);
  common.rotation.v41_rounding = call.flag("v41_rounding");
  keys.tokens_per_key = queries.tokens_per_key;
  queries.norm = query_norm(call);
  read_key_options(call, keys);
  if (keys.pooling != KeyPooling::kOverlapping) queries.tokens_per_key = 1;  // index_topk_pooled counts tokens
  call.run(kvsieve::prepare_step, common.positions, common.rotation, queries, keys, out);
}

void prepare_mla(Call& call) {
  const Tensor positions = call.indices("positions");
  MlaInputs inputs{.q_pe = call.input("q_pe"),
                   .ckv = call.input("ckv"),
                   .kpe = call.optional_input("kpe"),
                   .cache = call.output("cache"),
                   .kpe_cache = call.optional_output("kpe_cache"),
                   .block_table = call.optional_indices("block_table"),
                   .q_indptr = call.optional_indices("q_indptr"),
                   .table_rows = call.optional_indices("table_rows"),
                   .slots = call.optional_indices("slots"),
                   .norm_weight = call.optional_input("norm_weight"),
                   .eps = call.real("eps"),
                   .table = call.input("table"),
                   .interleaved = call.flag("interleaved"),
                   .rounding = call.scale_rounding()};
  const Tensor out = call.output("out");
  inputs.format = call.token_format();
  call.run(kvsieve::prepare_mla, positions, inputs, out);
}

void prepare_latents(Call& call) {
  const Tensor positions = call.indices("positions");
  const Tensor out = call.optional_output("out");
  const LatentInputs inputs{.cache = call.output("cache"),
                            .tokens = call.input("tokens"),
                            .block_table = call.optional_indices("block_table"),
                            .q_indptr = call.optional_indices("q_indptr"),
                            .table_rows = call.optional_indices("table_rows"),
                            .slots = call.optional_indices("slots"),
                            .norm_weight = call.optional_input("norm_weight"),
                            .eps = call.real("eps"),
                            .table = call.input("table"),
                            .tokens_per_key = call.integer("tokens_per_key"),
                            .compressor = compressor(call),
                            .v41_rounding = call.flag("v41_rounding"),
                            .format = call.token_format()};
  call.run(kvsieve::prepare_latents, positions, inputs, out);
}

void rotate_heads(Call& call) {
  const Tensor positions = call.indices("positions");
  const Tensor out = call.output("out");
  const HeadInputs inputs{.heads = call.input("heads"),
                          .table = call.input("table"),
                          .inverse = call.flag("inverse"),
                          .eps = call.optional_real("eps"),
                          .q_indptr = call.optional_indices("q_indptr")};
  call.run(kvsieve::rotate_heads, positions, inputs, out);
}

void window_slots(Call& call) {
  const Tensor positions = call.indices("positions");
  const WindowOutputs out{.slots = call.integer_output("out"), .counts = call.optional_integer_output("out_counts")};
  const WindowInputs inputs{.block_table = call.indices("block_table"),
                            .window = call.integer("window"),
                            .page_size = call.integer("page_size"),
                            .tokens_per_key = call.integer("tokens_per_key"),
                            .q_indptr = call.optional_indices("q_indptr"),
                            .table_rows = call.optional_indices("table_rows")};
  call.run(kvsieve::window_slots, positions, inputs, out);
}

void scale_weights(Call& call) {
  const Tensor weights = call.input("weights");
  const double weight_scale = call.real("weight_scale");
  const Tensor q_scales = call.input("q_scales");
  call.run(kvsieve::scale_weights, weights, weight_scale, q_scales, call.output("out"));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_CALL(prepare_queries)
KVSIEVE_FFI_CALL(prepare_keys)
KVSIEVE_FFI_CALL(prepare_step)
KVSIEVE_FFI_CALL(prepare_mla)
KVSIEVE_FFI_CALL(prepare_latents)
KVSIEVE_FFI_CALL(rotate_heads)
KVSIEVE_FFI_CALL(window_slots)
KVSIEVE_FFI_CALL(scale_weights)
