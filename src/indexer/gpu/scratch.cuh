// Lays out index_topk's shared and global scratch memory.
#pragma once

#include <cstddef>

#include "common/cuda_device.h"
#include "indexer/gpu/topk_sink.cuh"
#include "indexer/params.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

// Puts the candidate list in `spare_shared_bytes` if it fits there, and otherwise sets global_lists.
TopkSinkParams plan_topk_sink(const TopkParams& topk, void* workspace, int num_sms, std::size_t spare_shared_bytes);

// Zeroes the counters of a workspace that holds anything.
void clear_workspace(const DeviceFacts& device, const Context& context);

}  // namespace kvsieve::gpu
