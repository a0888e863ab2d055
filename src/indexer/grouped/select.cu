#include "indexer/grouped/select.cuh"

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "indexer/gpu/outputs.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {
namespace {

// Stored scores would otherwise be written from L2 to memory, under the reads of whatever runs next. A row's room is
// whole lines, unless the workspace is aligned to less.
__device__ void discard(const float* scores, int size) {
  constexpr int kLineScores = ptx::kLineBytes / sizeof(float);
  if (reinterpret_cast<std::uintptr_t>(scores) % ptx::kLineBytes != 0) return;
#pragma unroll 1
  for (int i = kLineScores * Team::thread(); i < size; i += kLineScores * Team::kThreads) ptx::discard_line(scores + i);
}

struct GroupRows {
  using Score = float;

  IndexerParams indexer;
  TopkParams topk;
  GroupScratch scratch;

  __device__ int count() const { return scratch.jobs()->count; }

  __device__ SelectJob<float> job(int index) const {
    const GroupJob& job = scratch.jobs()->jobs[index];
    const auto* tags =
        job.tags_offset != 0 ? reinterpret_cast<const int*>(scratch.scores() + job.tags_offset) : nullptr;
    return {job.size, scratch.scores() + job.scores_offset, tags};
  }

  __device__ void write(int index, const StreamList& list, int count) const {
    if (count < 0) return;
    const GroupJob job = scratch.jobs()->jobs[index];
    if (job.tags_offset == 0) discard(scratch.scores() + job.scores_offset, job.size);
    write_picks(indexer, topk, job.row, &job.line, list, count);
  }
};

}  // namespace

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const SelectGrid& grid, void* stream) {
  launch_select(device, GroupRows{indexer, topk, scratch}, topk.k, scratch.split(), grid, stream);
}

}  // namespace kvsieve::gpu
