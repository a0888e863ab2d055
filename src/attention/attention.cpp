// The calls of attention: check the arguments, then hand them to a back end.
#include "kvsieve/attention.h"

#include "attention/arguments.h"
#include "attention/backends.h"
#include "attention/sparse_arguments.h"
#include "common/call_checks.h"
#include "common/cuda_calls.h"
#include "common/device.h"
#include "common/value_checks.h"

namespace kvsieve {
namespace {

std::size_t workspace_bytes(Backend backend, Device device) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::attention_workspace_bytes(gpu::num_sms(device.index));
  }
  return 0;
}

template <class Inputs, class Params>
void attend(const char* call, const Inputs& inputs, const Params& params, const Context& context) {
  const Device device = inputs.q_nope.device;
  const Backend backend = choose_backend(call, device);
  check_workspace(call, context, workspace_bytes(backend, device));

  const DeviceGuard guard(device);
  if (should_check_values(call, device, context)) check_values(call, inputs, params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper) return hopper::attend(params, context);
    if (backend == Backend::kPortable) return portable::attend(params, context);
  }
  cpu::attend(params, context);
}

}  // namespace

std::size_t attention_workspace_bytes(Device device) {
  return workspace_bytes(choose_backend("mla_attention", device), device);
}

void mla_attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  const char* const call = "mla_attention";
  attend(call, inputs, check_attention(call, inputs, outputs), context);
}

void sparse_mla_attention(const SparseAttentionInputs& inputs, const SparseAttentionOutputs& outputs,
                          const Context& context) {
  const char* const call = "sparse_mla_attention";
  attend(call, inputs, check_sparse_attention(call, inputs, outputs), context);
}

void merge_states(const MergeInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  const char* const call = "merge_states";
  const MergeParams params = check_merge(call, inputs, outputs);
  const Backend backend = choose_backend(call, inputs.v.device);

  const DeviceGuard guard(inputs.v.device);
  if (params.num_rows == 0 || params.num_heads == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::merge_states(params, context);
  }
  cpu::merge_states(params, context);
}

}  // namespace kvsieve
