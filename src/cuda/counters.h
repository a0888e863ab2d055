// Zeroes the counters of a workspace that is not known to be clean.
#pragma once

#include "cuda/runtime.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

void clear_counters(const DeviceFacts& device, const Context& context);

}  // namespace kvsieve::gpu
