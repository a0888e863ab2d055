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

  __device__ static int check(int, int, int, const CandidateList& /*list*/, int list_size) { return list_size; }

  // The place of a row's last block depends on how many it chooses.
  __device__ static bool needs_all() { return true; }
  __device__ static bool is_plain() { return true; }

  template <bool kIsPlain>
  __device__ auto writer(int index, const CandidateList& list) const {
    return [out = wanted.out.row(rows.begin + index), tags = list.entries().tags, k = wanted.num_chosen(),
            last = wanted.in_row(length(index)) - 1](int entry, int index) {
      out[entry] = tags[index];
      if (entry == k - 1) out[k] = last;
    };
  }

  // A cut row that may have too few comes with a count of 0.
  __device__ __noinline__ int pick_again(int index, CandidateList list) const {
    const SelectJob<float> whole = job(index);
    Team::sync();  // the list is read
    return StreamSelect<float, true>::pick(list, wanted.num_chosen(), whole.part(0, whole.size)).count;
  }

  __device__ void write(int index, const CandidateList& list, int count) const {
    const int row = rows.begin + index;
    const int keys = length(index);
    if (count == 0) count = pick_again(index, list);
    if (count >= 0) return write_chosen_blocks(wanted, row, keys, list, count);
    if (wanted.num_ranked(keys) > 0) return;  // grouped_kernel has written it
#pragma unroll 1
    for (int i = Team::thread(); i < wanted.count; i += Team::kThreads) wanted.out.row(row)[i] = wanted.entry(i, keys);
  }
};

}  // namespace

void select_blocks(const DeviceFacts& device, const IndexerParams& indexer, const WantedCandidates& wanted,
                   const GroupScratch& scratch, const LaunchRows& rows, const Exchange& exchange,
                   const SelectGrid& grid, void* stream) {
  launch_select(device, BlockRows{indexer, wanted, scratch, rows}, wanted.num_chosen(), exchange, grid, stream);
}

}  // namespace kvsieve::gpu
