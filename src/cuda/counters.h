// Zeroes the counters of a workspace that is not known to be clean.
#pragma once

#include "cuda/runtime.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

// Zeroes them, and the bins of so many rows that blocks may share.
void clear_counters(const DeviceFacts& device, const Context& context, int cut_rows = 0);

}  // namespace kvsieve::gpu
