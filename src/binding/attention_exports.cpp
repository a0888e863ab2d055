// The declarations of attention's calls.
#include <cstdint>

#include "binding/call.h"
#include "binding/ffi.h"
#include "kvsieve/attention.h"
#include "kvsieve/gqa.h"

namespace kvsieve::ffi {
namespace {

AttentionOutputs attention_outputs(Call& call) { return {.out = call.output("out"), .lse = call.output("lse")}; }

void mla_attention(Call& call) {
  const AttentionInputs inputs{.q_nope = call.input("q_nope"),
                               .q_pe = call.optional_input("q_pe"),
                               .ckv = call.input("ckv"),
                               .kpe = call.optional_input("kpe"),
                               .q_indptr = call.optional_indices("q_indptr"),
                               .kv_indptr = call.optional_indices("kv_indptr"),
                               .kv_indices = call.indices("kv_indices"),
                               .kv_lens = call.optional_indices("kv_lens"),
                               .table_rows = call.optional_indices("table_rows"),
                               .sm_scale = call.real("sm_scale"),
                               .causal = call.flag("causal"),
                               .batch_invariant = call.flag("batch_invariant"),
                               .natural_lse = call.flag("natural_lse")};
  const AttentionOutputs outputs = attention_outputs(call);
  call.workspace();
  call.run(kvsieve::mla_attention, inputs, outputs);
}

void sparse_mla_attention(Call& call) {
  SparseAttentionInputs inputs{.q_nope = call.input("q_nope"),
                               .q_pe = call.optional_input("q_pe"),
                               .keys = {.ckv = call.input("ckv"),
                                        .kpe = call.optional_input("kpe"),
                                        .slots = call.indices("slots"),
                                        .slot_counts = call.optional_indices("slot_counts")},
                               .extra = {.ckv = call.optional_input("extra_ckv"),
                                         .kpe = call.optional_input("extra_kpe"),
                                         .slots = call.optional_indices("extra_slots"),
                                         .slot_counts = call.optional_indices("extra_slot_counts")},
                               .sink = call.optional_input("sink"),
                               .sm_scale = call.real("sm_scale"),
                               .batch_invariant = call.flag("batch_invariant"),
                               .natural_lse = call.flag("natural_lse")};
  const SparseAttentionOutputs outputs{
      .out = call.output("out"), .lse = call.output("lse"), .max_logits = call.optional_output("max_logits")};
  call.workspace();
  inputs.keys.format = call.token_format();
  inputs.extra.format = call.token_format("extra_format");
  call.run(kvsieve::sparse_mla_attention, inputs, outputs);
}

GqaInputs gqa_inputs(Call& call) {
  return {.q = call.input("q"),
          .keys = call.input("keys"),
          .values = call.input("values"),
          .k_scale = {call.optional_real("k_factor").value_or(1), call.optional_input("k_factors")},
          .v_scale = {call.optional_real("v_factor").value_or(1), call.optional_input("v_factors")},
          .sm_scale = call.real("sm_scale"),
          .batch_invariant = call.flag("batch_invariant"),
          .natural_lse = call.flag("natural_lse")};
}

void sparse_attention(Call& call) {
  const GqaInputs inputs = gqa_inputs(call);
  const PickedSlots picks{.slots = call.indices("slots"), .slot_counts = call.optional_indices("slot_counts")};
  const AttentionOutputs outputs = attention_outputs(call);
  call.workspace();
  call.run(kvsieve::sparse_attention, inputs, picks, outputs);
}

void block_sparse_attention(Call& call) {
  const GqaInputs inputs = gqa_inputs(call);
  const PickedBlocks picks{.blocks = call.indices("blocks"),
                           .block_size = call.integer("block_size"),
                           .seq_lens = call.indices("seq_lens"),
                           .block_table = call.indices("block_table"),
                           .q_indptr = call.optional_indices("q_indptr"),
                           .table_rows = call.optional_indices("table_rows")};
  const AttentionOutputs outputs = attention_outputs(call);
  call.workspace();
  call.run(kvsieve::block_sparse_attention, inputs, picks, outputs);
}

void merge_states(Call& call) {
  const MergeInputs inputs{.v = call.input("v"), .s = call.input("s"), .natural_lse = call.flag("natural_lse")};
  call.run(kvsieve::merge_states, inputs, attention_outputs(call));
}

PyObject* attention_workspace_bytes(Arguments& arguments) {
  return to_python(static_cast<std::int64_t>(kvsieve::attention_workspace_bytes(arguments.device())));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_CALL(mla_attention)
KVSIEVE_FFI_CALL(sparse_mla_attention)
KVSIEVE_FFI_CALL(sparse_attention)
KVSIEVE_FFI_CALL(block_sparse_attention)
KVSIEVE_FFI_CALL(merge_states)
KVSIEVE_FFI_EXPORT(attention_workspace_bytes)
