// KVSIEVE_CHECK=1 for the swap calls. Each throws for the first value that a back end would pass over or repair.
#pragma once

#include "kvsieve/swap.h"
#include "swap/params.h"

namespace kvsieve {

void check_values(PlanParams params, const SwapInputs& inputs, const SwapState& state, const Context& context);
void check_values(ResetParams params, const Tensor& table_rows, const Context& context);
void check_values(CopyParams params, const Tensor& slots, const Tensor& source_slots, const Context& context);
void check_values(RemapParams params, const Tensor& slots, const Tensor& mapping, const Context& context);

}  // namespace kvsieve
