// The functions that python/kvsieve/_indexer_ops.py calls. Each reads its arguments in the order of that file.
#include <cstddef>
#include <cstdint>

#include "base/call_checks.h"
#include "base/checks.h"
#include "binding/ffi.h"
#include "binding/workspace.h"
#include "indexer/arguments.h"
#include "kvsieve/indexer.h"
#include "kvsieve/limits.h"
#include "kvsieve/prefix.h"

namespace kvsieve::ffi {
namespace {

IndexerInputs indexer_inputs(Arguments& arguments) {
  return {.q = arguments.tensor(),
          .cache = arguments.tensor(),
          .weights = arguments.tensor(),
          .seq_lens = arguments.tensor(),
          .block_table = arguments.tensor(),
          .q_indptr = arguments.tensor(),
          .table_rows = arguments.tensor(),
          .max_seq_len = arguments.optional_integer()};
}

void read_format(Arguments& arguments, IndexerInputs& inputs) {
  inputs.q_scales = arguments.tensor();
  inputs.layout = arguments.layout();
}

FlatIndexerInputs flat_indexer_inputs(Arguments& arguments) {
  return {.q = arguments.tensor(),
          .keys = arguments.tensor(),
          .scales = arguments.tensor(),
          .weights = arguments.tensor(),
          .starts = arguments.tensor(),
          .ends = arguments.tensor(),
          .max_seq_len = arguments.optional_integer(),
          .q_scales = arguments.tensor()};
}

TVMFFIAny index_topk(Arguments& arguments) {
  IndexerInputs inputs = indexer_inputs(arguments);
  const std::int64_t k = arguments.integer();
  const TopkOutputs outputs{arguments.tensor(), arguments.tensor(), arguments.tensor()};
  read_format(arguments, inputs);
  inputs.prefix_groups = arguments.tensor();
  const Context context = context_with_workspace(arguments, inputs.q);
  kvsieve::index_topk(inputs, k, outputs, context);
  return none();
}

TVMFFIAny find_prefix_groups(Arguments& arguments) {
  const PrefixInputs inputs{arguments.tensor(), arguments.tensor(), arguments.integer(), arguments.tensor()};
  const Tensor out = arguments.tensor();
  kvsieve::find_prefix_groups(inputs, out, arguments.context(inputs.seq_lens.device));
  return none();
}

// index_topk's checks of the arguments that only it takes, for a layer that must refuse them before it stores any key.
TVMFFIAny check_picks(Arguments& arguments) {
  constexpr const char* kCall = "index_topk";
  const IndexerInputs inputs{.q = arguments.tensor(),
                             .cache = arguments.tensor(),
                             .block_table = arguments.tensor(),
                             .q_indptr = arguments.tensor(),
                             .table_rows = arguments.tensor(),
                             .prefix_groups = arguments.tensor()};
  const int k = check_range(kCall, "k", arguments.integer(), 1, kMaxK);
  const bool has_indptr = inputs.q_indptr.given();
  const bool is_decode = !has_indptr && !inputs.prefix_groups.given();
  check_prefix_groups(kCall, inputs, has_indptr ? inputs.q_indptr.shape[0] - 1 : inputs.q.shape[0]);
  const TopkOutputs outputs{arguments.tensor(), arguments.tensor()};
  check_topk_outputs(kCall, inputs, k, outputs);
  const Context context = context_with_workspace(arguments, inputs.q);
  Tensor workspace;
  if (arguments.integer() != 0) {
    const Device device = inputs.q.device;
    workspace = check_workspace(
        kCall, context, is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k), k);
  }
  check_apart_from_inputs(kCall, inputs,
                          {{"out", outputs.out}, {"out_positions", outputs.out_positions}, {"workspace", workspace}});
  return none();
}

TVMFFIAny index_scores(Arguments& arguments) {
  IndexerInputs inputs = indexer_inputs(arguments);
  const bool clean = arguments.integer() != 0;
  const Tensor out = arguments.tensor();
  read_format(arguments, inputs);
  kvsieve::index_scores(inputs, out, clean, context_with_workspace(arguments, inputs.q));
  return none();
}

TVMFFIAny index_topk_flat(Arguments& arguments) {
  FlatIndexerInputs inputs = flat_indexer_inputs(arguments);
  inputs.offsets = arguments.tensor();
  const std::int64_t k = arguments.integer();
  const FlatTopkOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_workspace(arguments, inputs.q);
  kvsieve::index_topk_flat(inputs, k, outputs, context);
  return none();
}

TVMFFIAny index_scores_flat(Arguments& arguments) {
  const FlatIndexerInputs inputs = flat_indexer_inputs(arguments);
  const bool clean = arguments.integer() != 0;
  const Tensor out = arguments.tensor();
  kvsieve::index_scores_flat(inputs, out, clean, context_with_workspace(arguments, inputs.q));
  return none();
}

TVMFFIAny workspace_bytes(Arguments& arguments) {
  const Device device = arguments.device();
  const std::int64_t k = arguments.integer();
  const bool is_decode = arguments.integer() != 0;
  const std::size_t bytes = is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k);
  return to_any(static_cast<std::int64_t>(bytes));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(index_topk)
KVSIEVE_FFI_EXPORT(find_prefix_groups)
KVSIEVE_FFI_EXPORT(check_picks)
KVSIEVE_FFI_EXPORT(index_scores)
KVSIEVE_FFI_EXPORT(index_topk_flat)
KVSIEVE_FFI_EXPORT(index_scores_flat)
KVSIEVE_FFI_EXPORT(workspace_bytes)
