// The swap calls: each checks its arguments, then hands them to a back end.
#include "kvsieve/swap.h"

#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "swap/arguments.h"
#include "swap/backends.h"

namespace kvsieve {

void swap_in(const Tensor& cache, const SwapInputs& inputs, const SwapState& state, const SwapOutputs& outputs,
             const Context& context) {
  const Backend backend = choose_backend(kSwapIn, cache.device);
  const CallScope scope(kSwapIn, cache.device, context);
  const SwapParams params = check_swap_in(cache, inputs, state, outputs);
  if (params.plan.num_rows == 0) return;
  const bool checks_values = should_check_values(kSwapIn, cache.device, context);
  if (checks_values) check_values(params.plan, inputs, state, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) {
      gpu::plan_swap(params.plan, context);
      gpu::copy_tokens(params.copy, context);
      if (checks_values) wait_and_raise_fault(kSwapIn, context);
      return;
    }
  }
  cpu::plan_swap(params.plan, context);
  cpu::copy_tokens(params.copy, context);
}

void reset_swap_state(const SwapState& state, const Tensor& table_rows, std::int64_t resident, const Context& context) {
  const ResetParams params = check_reset(state, table_rows, resident);
  const Device device = state.order.device;
  const Backend backend = choose_backend(kResetSwapState, device);
  const CallScope scope(kResetSwapState, device, context);
  if (params.grid.size == 0) return;
  if (should_check_values(kResetSwapState, device, context)) check_values(params, table_rows, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::reset_swap_state(params, context);
  }
  cpu::reset_swap_state(params, context);
}

void copy_mla_tokens(const Tensor& cache, const Tensor& source, const Tensor& slots, const Tensor& source_slots,
                     const Context& context, std::optional<MlaCacheFormat> format) {
  const Backend backend = choose_backend(kCopyMlaTokens, slots.device);
  const CallScope scope(kCopyMlaTokens, slots.device, context);
  const CopyParams params = check_copy(cache, source, slots, source_slots, format);
  if (params.grid.size == 0) return;
  if (should_check_values(kCopyMlaTokens, slots.device, context)) check_values(params, slots, source_slots, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::copy_tokens(params, context);
  }
  cpu::copy_tokens(params, context);
}

void remap_slots(const Tensor& slots, const Tensor& mapping, const Tensor& out, const Context& context) {
  const RemapParams params = check_remap(slots, mapping, out);
  const Backend backend = choose_backend(kRemapSlots, slots.device);
  const CallScope scope(kRemapSlots, slots.device, context);
  if (params.grid.size == 0) return;
  if (should_check_values(kRemapSlots, slots.device, context)) check_values(params, slots, mapping, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::remap_slots(params, context);
  }
  cpu::remap_slots(params, context);
}

}  // namespace kvsieve
