// The calls of attention: check the arguments, then hand them to a back end.
#include "kvsieve/attention.h"

#include "attention/arguments.h"
#include "attention/backends.h"
#include "attention/sparse_arguments.h"
#include "base/call_checks.h"
#include "base/overlap.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"

namespace kvsieve {
namespace {

std::size_t workspace_bytes(Backend backend, Device device) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::attention_workspace_bytes(gpu::card_facts(device.index).num_sms);
  }
  return 0;
}

void check_tensors_apart(const char* call, const AttentionInputs& inputs, const AttentionOutputs& outputs,
                         const Tensor& workspace) {
  check_apart(call, {{"out", outputs.out}, {"lse", outputs.lse}, {"workspace", workspace}},
              {{"q_nope", inputs.q_nope},
               {"q_pe", inputs.q_pe},
               {"ckv", inputs.ckv},
               {"kpe", inputs.kpe},
               {"q_indptr", inputs.q_indptr},
               {"kv_indptr", inputs.kv_indptr},
               {"kv_indices", inputs.kv_indices},
               {"kv_lens", inputs.kv_lens},
               {"table_rows", inputs.table_rows}});
}

void check_tensors_apart(const char* call, const SparseAttentionInputs& inputs, const SparseAttentionOutputs& outputs,
                         const Tensor& workspace) {
  check_apart(
      call, {{"out", outputs.out}, {"lse", outputs.lse}, {"max_logits", outputs.max_logits}, {"workspace", workspace}},
      {{"q_nope", inputs.q_nope},
       {"q_pe", inputs.q_pe},
       {"sink", inputs.sink},
       {"ckv", inputs.keys.ckv},
       {"kpe", inputs.keys.kpe},
       {"slots", inputs.keys.slots},
       {"slot_counts", inputs.keys.slot_counts},
       {"extra_ckv", inputs.extra.ckv},
       {"extra_kpe", inputs.extra.kpe},
       {"extra_slots", inputs.extra.slots},
       {"extra_slot_counts", inputs.extra.slot_counts}});
}

template <class Inputs, class Outputs, class Params>
void attend(const char* call, const Inputs& inputs, const Outputs& outputs, const Params& params,
            const Context& context) {
  const Device device = inputs.q_nope.device;
  const Backend backend = choose_backend(call, device);
  check_tensors_apart(call, inputs, outputs, check_workspace(call, context, workspace_bytes(backend, device)));

  const CallScope scope(call, device, context);
  if (should_check_values(call, device, context)) check_values(call, inputs, params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::attend(backend, params, context);
  }
  cpu::attend(params, context);
}

}  // namespace

std::size_t attention_workspace_bytes(Device device) {
  return workspace_bytes(choose_backend("mla_attention", device), device);
}

void mla_attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  const char* const call = "mla_attention";
  attend(call, inputs, outputs, check_attention(call, inputs, outputs), context);
}

void sparse_mla_attention(const SparseAttentionInputs& inputs, const SparseAttentionOutputs& outputs,
                          const Context& context) {
  const char* const call = "sparse_mla_attention";
  attend(call, inputs, outputs, check_sparse_attention(call, inputs, outputs), context);
}

void merge_states(const MergeInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  const char* const call = "merge_states";
  const MergeParams params = check_merge(call, inputs, outputs);
  check_apart(call, {{"out", outputs.out}, {"lse", outputs.lse}}, {{"v", inputs.v}, {"s", inputs.s}});
  const Backend backend = choose_backend(call, inputs.v.device);

  const CallScope scope(call, inputs.v.device, context);
  if (params.num_rows == 0 || params.num_heads == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::merge_states(params, context);
  }
  cpu::merge_states(params, context);
}

}  // namespace kvsieve
