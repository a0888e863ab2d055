// Checks the arguments of the swap calls. Where there are caches, the device that the call runs on must be current.
#pragma once

#include "kvsieve/swap.h"
#include "swap/params.h"

namespace kvsieve {

inline constexpr const char* kSwapIn = "swap_in";
inline constexpr const char* kResetSwapState = "reset_swap_state";
inline constexpr const char* kCopyMlaTokens = "copy_mla_tokens";
inline constexpr const char* kRemapSlots = "remap_slots";

struct SwapParams {
  PlanParams plan;
  CopyParams copy;
};

SwapParams check_swap_in(const Tensor& cache, const SwapInputs& inputs, const SwapState& state,
                         const SwapOutputs& outputs);
ResetParams check_reset(const SwapState& state, const Tensor& table_rows, std::int64_t resident);
CopyParams check_copy(const Tensor& cache, const Tensor& source, const Tensor& slots, const Tensor& source_slots,
                      std::optional<MlaCacheFormat> format);
RemapParams check_remap(const Tensor& slots, const Tensor& mapping, const Tensor& out);

// For KVSIEVE_CHECK=1: each throws for the first value that a back end would pass over or repair.
void check_values(PlanParams params, const SwapInputs& inputs, const SwapState& state, const Context& context);
void check_values(ResetParams params, const Tensor& table_rows, const Context& context);
void check_values(CopyParams params, const Tensor& slots, const Tensor& source_slots, const Context& context);
void check_values(RemapParams params, const Tensor& slots, const Tensor& mapping, const Context& context);

}  // namespace kvsieve
