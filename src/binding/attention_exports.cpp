// The functions that python/kvsieve/_attention_ops.py calls. Each reads its arguments in the order of that file.
#include <cstdint>

#include "binding/ffi.h"
#include "binding/workspace.h"
#include "kvsieve/attention.h"

namespace kvsieve::ffi {
namespace {

TVMFFIAny mla_attention(Arguments& arguments) {
  const AttentionInputs inputs{.q_nope = arguments.tensor(),
                               .q_pe = arguments.tensor(),
                               .ckv = arguments.tensor(),
                               .kpe = arguments.tensor(),
                               .q_indptr = arguments.tensor(),
                               .kv_indptr = arguments.tensor(),
                               .kv_indices = arguments.tensor(),
                               .kv_lens = arguments.tensor(),
                               .table_rows = arguments.tensor(),
                               .sm_scale = arguments.real(),
                               .causal = arguments.integer() != 0,
                               .batch_invariant = arguments.integer() != 0,
                               .natural_lse = arguments.integer() != 0};
  const AttentionOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_workspace(arguments, inputs.q_nope, "q_nope");
  kvsieve::mla_attention(inputs, outputs, context);
  return none();
}

SparseKeys sparse_keys(Arguments& arguments) {
  return {.ckv = arguments.tensor(),
          .kpe = arguments.tensor(),
          .slots = arguments.tensor(),
          .slot_counts = arguments.tensor()};
}

TVMFFIAny sparse_mla_attention(Arguments& arguments) {
  const SparseAttentionInputs inputs{.q_nope = arguments.tensor(),
                                     .q_pe = arguments.tensor(),
                                     .keys = sparse_keys(arguments),
                                     .extra = sparse_keys(arguments),
                                     .sink = arguments.tensor(),
                                     .sm_scale = arguments.real(),
                                     .batch_invariant = arguments.integer() != 0,
                                     .natural_lse = arguments.integer() != 0};
  const SparseAttentionOutputs outputs{arguments.tensor(), arguments.tensor(), arguments.tensor()};
  const Context context = context_with_workspace(arguments, inputs.q_nope, "q_nope");
  kvsieve::sparse_mla_attention(inputs, outputs, context);
  return none();
}

TVMFFIAny merge_states(Arguments& arguments) {
  const MergeInputs inputs{arguments.tensor(), arguments.tensor(), arguments.integer() != 0};
  const AttentionOutputs outputs{arguments.tensor(), arguments.tensor()};
  kvsieve::merge_states(inputs, outputs, arguments.context(inputs.v.device));
  return none();
}

TVMFFIAny attention_workspace_bytes(Arguments& arguments) {
  return to_any(static_cast<std::int64_t>(kvsieve::attention_workspace_bytes(arguments.device())));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(mla_attention)
KVSIEVE_FFI_EXPORT(sparse_mla_attention)
KVSIEVE_FFI_EXPORT(merge_states)
KVSIEVE_FFI_EXPORT(attention_workspace_bytes)
