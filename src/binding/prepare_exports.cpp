// The functions that python/kvsieve/_prepare_ops.py calls. Each reads its arguments in the order of its schema there.
#include "binding/ffi.h"
#include "kvsieve/prepare.h"

namespace kvsieve::ffi {
namespace {

// What the indexer's three preparation calls start with.
struct Common {
  explicit Common(Arguments& arguments)
      : positions(arguments.tensor()),
        rotation{.table = arguments.tensor(),
                 .interleaved = arguments.integer() != 0,
                 .last = arguments.integer() != 0,
                 .hadamard = arguments.integer() != 0},
        rounding(arguments.scale_rounding()) {}

  Tensor positions;
  Rotation rotation;
  ScaleRounding rounding;
};

QueryInputs query_inputs(Arguments& arguments, const Common& common) {
  return {.q = arguments.tensor(),
          .weights = arguments.tensor(),
          .weight_scale = arguments.optional_real(),
          .rounding = common.rounding,
          .tokens_per_key = arguments.integer()};
}

PreparedQueries query_outputs(Arguments& arguments) {
  return {arguments.tensor(), arguments.tensor(), arguments.tensor(), arguments.tensor()};
}

std::optional<Compressor> compressor(Arguments& arguments) {
  const Compressor given{arguments.tensor(), arguments.tensor(), arguments.tensor(), arguments.tensor()};
  return given.position_bias.given() || given.state.given() ? std::optional(given) : std::nullopt;
}

KeyInputs key_inputs(Arguments& arguments, const Common& common) {
  return {.cache = arguments.tensor(),
          .keys = arguments.tensor(),
          .block_table = arguments.tensor(),
          .q_indptr = arguments.tensor(),
          .table_rows = arguments.tensor(),
          .norm = {arguments.tensor(), arguments.tensor(), arguments.real()},
          .compressor = compressor(arguments),
          .rounding = common.rounding,
          .layout = arguments.layout(),
          .slots = arguments.tensor()};
}

TVMFFIAny prepare_queries(Arguments& arguments) {
  const Common common(arguments);
  QueryInputs queries = query_inputs(arguments, common);
  const PreparedQueries out = query_outputs(arguments);
  queries.q_indptr = arguments.tensor();
  kvsieve::prepare_queries(common.positions, common.rotation, queries, out, arguments.context(queries.q.device));
  return none();
}

TVMFFIAny prepare_keys(Arguments& arguments) {
  const Common common(arguments);
  const KeyInputs keys = key_inputs(arguments, common);
  kvsieve::prepare_keys(common.positions, common.rotation, keys, arguments.context(keys.keys.device));
  return none();
}

TVMFFIAny prepare_step(Arguments& arguments) {
  const Common common(arguments);
  const QueryInputs queries = query_inputs(arguments, common);
  const PreparedQueries out = query_outputs(arguments);
  const KeyInputs keys = key_inputs(arguments, common);
  kvsieve::prepare_step(common.positions, common.rotation, queries, keys, out, arguments.context(queries.q.device));
  return none();
}

TVMFFIAny prepare_mla(Arguments& arguments) {
  const Tensor positions = arguments.tensor();
  const MlaInputs inputs{.q_pe = arguments.tensor(),
                         .ckv = arguments.tensor(),
                         .kpe = arguments.tensor(),
                         .cache = arguments.tensor(),
                         .kpe_cache = arguments.tensor(),
                         .block_table = arguments.tensor(),
                         .q_indptr = arguments.tensor(),
                         .table_rows = arguments.tensor(),
                         .slots = arguments.tensor(),
                         .norm_weight = arguments.tensor(),
                         .eps = arguments.real(),
                         .table = arguments.tensor(),
                         .interleaved = arguments.integer() != 0,
                         .rounding = arguments.scale_rounding()};
  const Tensor out = arguments.tensor();
  kvsieve::prepare_mla(positions, inputs, out, arguments.context(inputs.q_pe.device));
  return none();
}

TVMFFIAny scale_weights(Arguments& arguments) {
  const Tensor weights = arguments.tensor();
  const double weight_scale = arguments.real();
  const Tensor q_scales = arguments.tensor();
  const Tensor out = arguments.tensor();
  kvsieve::scale_weights(weights, weight_scale, q_scales, out, arguments.context(weights.device));
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(prepare_queries)
KVSIEVE_FFI_EXPORT(prepare_keys)
KVSIEVE_FFI_EXPORT(prepare_step)
KVSIEVE_FFI_EXPORT(prepare_mla)
KVSIEVE_FFI_EXPORT(scale_weights)
