// The calls of grouped-query attention: check the arguments, then hand them to a back end.
#include "kvsieve/gqa.h"

#include "attention/gqa/arguments.h"
#include "base/call_checks.h"
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"

namespace kvsieve {
namespace {

// `indices` are the tensors of `picks`.
template <class Picks, class... Named>
void attend(const char* call, const GqaInputs& inputs, const Picks& picks, const AttentionOutputs& outputs,
            const Context& context, const Named&... indices) {
  GqaParams params = check_gqa(call, inputs, outputs);
  check_picks(call, inputs, picks, params);
  const Device device = inputs.q.device;
  const Backend backend = choose_backend(call, device);
  const Tensor workspace = check_workspace(call, context, attention_workspace_bytes(device));
  check_apart(call, {{"out", outputs.out}, {"lse", outputs.lse}, {"workspace", workspace}},
              {{"q", inputs.q},
               {"keys", inputs.keys},
               {"values", inputs.values},
               {"k_scale", inputs.k_scale.tensor},
               {"v_scale", inputs.v_scale.tensor},
               indices...});

  const CallScope scope(call, device, context);
  if (should_check_values(call, device, context)) check_values(call, picks, params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::attend(backend, params, context);
  }
  cpu::attend(params, context);
}

}  // namespace

void sparse_attention(const GqaInputs& inputs, const PickedSlots& picks, const AttentionOutputs& outputs,
                      const Context& context) {
  attend("sparse_attention", inputs, picks, outputs, context, NamedTensor{"slots", picks.slots},
         NamedTensor{"slot_counts", picks.slot_counts});
}

void block_sparse_attention(const GqaInputs& inputs, const PickedBlocks& picks, const AttentionOutputs& outputs,
                            const Context& context) {
  attend("block_sparse_attention", inputs, picks, outputs, context, NamedTensor{"blocks", picks.blocks},
         NamedTensor{"seq_lens", picks.seq_lens}, NamedTensor{"block_table", picks.block_table},
         NamedTensor{"q_indptr", picks.q_indptr}, NamedTensor{"table_rows", picks.table_rows});
}

}  // namespace kvsieve
