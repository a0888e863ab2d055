// The calls that select from given scores: check the arguments, then hand them to a back end.
#include "kvsieve/topk.h"

#include "common/call_checks.h"
#include "common/checks.h"
#include "common/cuda_calls.h"
#include "common/device.h"
#include "common/value_checks.h"
#include "topk/arguments.h"
#include "topk/backends.h"

namespace kvsieve {
namespace {

std::size_t workspace_bytes(Backend backend, Device device, int num_rows, int width, int k) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu && num_rows > 0) {
      return gpu::topk_workspace_bytes(num_rows, width, k, gpu::num_sms(device.index));
    }
  }
  return 0;
}

// `inputs` are for check_values.
template <class... Inputs>
void run(const char* call, const SelectionParams& params, Device device, const Context& context,
         const Inputs&... inputs) {
  const Backend backend = choose_backend(call, device);
  check_workspace(call, context, workspace_bytes(backend, device, params.num_rows, params.width, params.k), params.k);

  const DeviceGuard guard(device);
  if (should_check_values(call, device, context)) check_values(call, inputs..., params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::topk(params, context);
  }
  cpu::topk(params, context);
}

}  // namespace

std::size_t topk_workspace_bytes(Device device, std::int64_t num_rows, std::int64_t width, std::int64_t k) {
  const char* const call = "topk";
  return workspace_bytes(choose_backend(call, device), device, check_range(call, "num_rows", num_rows, 0, kMaxRows),
                         check_range(call, "width", width, 0, kMaxSlots), check_range(call, "k", k, 1, kMaxK));
}

void topk(const SelectionInputs& inputs, std::int64_t k, const SelectionOutputs& outputs, const Context& context) {
  const char* const call = "topk";
  run(call, check_selection(call, inputs, k, outputs), inputs.scores.device, context, inputs);
}

void minimax_decode_topk(const MinimaxInputs& inputs, std::int64_t topk, const Tensor& out, const Context& context) {
  const char* const call = "minimax_decode_topk";
  run(call, check_minimax(call, inputs, topk, out), inputs.score.device, context, inputs, MinimaxPaging{});
}

void minimax_decode_topk_page_table(const MinimaxInputs& inputs, const MinimaxPaging& paging, std::int64_t topk,
                                    const MinimaxPageOutputs& outputs, const Context& context) {
  const char* const call = "minimax_decode_topk_page_table";
  run(call, check_minimax(call, inputs, paging, topk, outputs), inputs.score.device, context, inputs, paging);
}

}  // namespace kvsieve
