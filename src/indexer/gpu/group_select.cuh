// The kernel after group_kernel. It picks the keys of the rows whose scores were stored, or else of those that were
// cut.
#pragma once

#include "common/cuda_device.h"
#include "indexer/gpu/group_scratch.cuh"
#include "indexer/gpu/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// `rows` and `num_blocks` are those of the launch before.
void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const LaunchRows& rows, int num_blocks, void* stream);

}  // namespace kvsieve::gpu
