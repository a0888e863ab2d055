// The kernel after group_kernel, which picks the keys of the rows that were cut between its blocks.
#pragma once

#include "common/cuda_device.h"
#include "indexer/gpu/group_scratch.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// `num_rows` and `num_blocks` are those of the launch before.
void merge_cut_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                      const GroupScratch& scratch, int num_rows, int num_blocks, void* stream);

}  // namespace kvsieve::gpu
