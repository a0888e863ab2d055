#include "indexer/candidates/select.cuh"

#include "indexer/grouped/select.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {
namespace {

// A job for each row of the launch. Only a row with a choice has been left one in the scratch memory.
struct BlockRows {
  using Score = float;

  PagedParams indexer;
  WantedCandidates wanted;
  GroupScratch scratch;
  LaunchRows rows;

  __device__ int count() const { return rows.end - rows.begin; }
  __device__ int length(int index) const { return WantedCandidates::length_of(indexer, rows.begin + index); }

  __device__ SelectJob<float> job(int index) const {
    return wanted.num_ranked(length(index)) > 0 ? select_job(scratch, index) : SelectJob<float>{};
  }

  __device__ static void prefetch(int /*index*/, int /*first*/, int /*size*/) {}

  __device__ void write(int index, const CandidateList& list, int count) const {
    const int row = rows.begin + index;
    const int keys = length(index);
    if (count >= 0) return write_chosen_blocks(wanted, row, keys, list, count);
    if (wanted.num_ranked(keys) > 0) return;  // grouped_kernel has written it
#pragma unroll 1
    for (int i = Team::thread(); i < wanted.count; i += Team::kThreads) wanted.out.row(row)[i] = wanted.entry(i, keys);
  }
};

}  // namespace

void select_blocks(const DeviceFacts& device, const IndexerParams& indexer, const WantedCandidates& wanted,
                   const GroupScratch& scratch, const LaunchRows& rows, int grid_blocks, void* stream) {
  launch_select(device, BlockRows{indexer, wanted, scratch, rows}, wanted.num_chosen(), {}, {grid_blocks}, stream);
}

}  // namespace kvsieve::gpu
