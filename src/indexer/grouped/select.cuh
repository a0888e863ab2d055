// The kernel after grouped_kernel. It picks the keys of the rows whose scores were stored, or else of those that were
// cut.
#pragma once

#include "cuda/runtime.h"
#include "indexer/grouped/scratch.cuh"
#include "indexer/params.h"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {

__device__ inline SelectJob<float> select_job(const GroupScratch& scratch, int index) {
  const GroupJob& job = scratch.jobs()->jobs[index];
  const auto* tags = job.tags_offset != 0 ? reinterpret_cast<const int*>(scratch.scores() + job.tags_offset) : nullptr;
  return {job.size, scratch.scores() + job.scores_offset, tags};
}

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const Exchange& exchange, const SelectGrid& grid, void* stream);

}  // namespace kvsieve::gpu
