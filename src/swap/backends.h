// What each back end of the swap calls provides. Every call has work to do, and all of them give the same results.
#pragma once

#include <cstdint>

#include "kvsieve/context.h"
#include "swap/params.h"

namespace kvsieve::cpu {

void plan_swap(const PlanParams& params, const Context& context);
void copy_tokens(const CopyParams& params, const Context& context);
void reset_swap_state(const ResetParams& params, const Context& context);
void remap_slots(const RemapParams& params, const Context& context);

}  // namespace kvsieve::cpu

namespace kvsieve::gpu {

void plan_swap(PlanParams params, const Context& context);
void copy_tokens(const CopyParams& params, const Context& context);
void reset_swap_state(const ResetParams& params, const Context& context);
void remap_slots(const RemapParams& params, const Context& context);

// Where the current device sees these bytes of host memory, or null unless they are pinned and mapped. It touches no
// stream, so it may run during graph capture.
std::uint8_t* mapped_address(const std::uint8_t* host, std::int64_t bytes);

}  // namespace kvsieve::gpu
