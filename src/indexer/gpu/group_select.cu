#include "indexer/gpu/group_select.cuh"

#include "indexer/gpu/outputs.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {
namespace {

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
    write_picks(indexer, topk, job.row, &job.line, list, count);
  }
};

}  // namespace

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, int num_rows, void* stream) {
  const int blocks = has_two_blocks_per_sm(num_rows, device) ? 2 * device.num_sms : device.num_sms;
  launch_select(device, GroupRows{indexer, topk, scratch}, topk.k, scratch.split(), blocks, stream);
}

}  // namespace kvsieve::gpu
