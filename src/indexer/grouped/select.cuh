// The kernel after grouped_kernel. It picks the keys of the rows whose scores were stored, or else of those that were
// cut.
#pragma once

#include "cuda/runtime.h"
#include "indexer/grouped/scratch.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const Exchange& exchange, const SelectGrid& grid, void* stream);

}  // namespace kvsieve::gpu
