// The counters at the start of a workspace, through which blocks learn that they are a row's last.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/runtime.h"
#include "kvsieve/context.h"
#include "select/row_pieces.cuh"

namespace kvsieve::gpu {

// These bytes must be zero before a launch, and are zero again after it. The rest of a workspace may hold anything.
inline constexpr std::size_t kCounterBytes = kMaxBlocks * sizeof(std::uint32_t);

void clear_counters(const DeviceFacts& device, const Context& context);

}  // namespace kvsieve::gpu
