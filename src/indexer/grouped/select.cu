#include "indexer/grouped/select.cuh"

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/gpu/short_rows.cuh"
#include "indexer/grouped/target.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {
namespace {

struct GroupRows {
  using Score = float;

  IndexerParams indexer;
  TopkParams topk;
  GroupScratch scratch;

  __device__ int count() const { return scratch.jobs()->count; }

  __device__ SelectJob<float> job(int index) const { return select_job(scratch, index); }

  __device__ RowTarget target(int index) const {
    const GroupJob job = scratch.jobs()->jobs[index];
    if (job.size == 0) return {};
    RowTarget target = target_of(indexer, topk, job.row, job.line);
    target.discards_scores = true;
    return target;
  }

  __device__ void write_unscored(int index) const {
    const int row = scratch.jobs()->jobs[index].row;
    const int each = round_up(ceil_div<unsigned>(topk.k, Team::kWarps), 128U);
    const int begin = Warp::index() * each;
    if (row < 0 || begin >= topk.k) return;
    write_short_row(indexer, topk, row, topk.max_unscored_length(), begin, lesser(begin + each, topk.k));
  }

  // The page ids, at even steps.
  __device__ void prefetch(int index, int first, int size) const {
    const GroupJob& job = scratch.jobs()->jobs[index];
    const IndexArray& pages = job.line.pages;
    if (!Team::is_last_warp() || size == 0 || job.tags_offset != 0 || pages.data == nullptr) return;
    const int position = first + Warp::lane() * (size / Warp::kThreads);
    ptx::prefetch_to_l1(pages.shifted(indexer.cache.granule_of(position) * pages.stride).data);
  }

  // Unseen keys have scored -inf.
  __device__ static int check(int, int, int, const CandidateList& /*list*/, int list_size) { return list_size; }

  __device__ static bool needs_all() { return false; }

  __device__ bool is_plain() const {
    return !indexer.is_flat() && topk.positions.data == nullptr && topk.scores.data == nullptr;
  }

  template <bool kIsPlain>
  __device__ auto writer(int index, const CandidateList& list) const {
    const GroupJob job = scratch.jobs()->jobs[index];
    if constexpr (kIsPlain) {
      return [this, line = job.line, slots = topk.slots.row(job.row), tags = list.entries().tags](
                 int entry, int index) { slots[entry] = index >= 0 ? line.seen_slot(indexer.cache, tags[index]) : -1; };
    } else {
      return PickWriter(indexer, topk, job.row, &job.line, list.entries());
    }
  }

  __device__ void write(int index, const CandidateList& list, int count) const {
    if (count < 0) return write_unscored(index);
    const GroupJob job = scratch.jobs()->jobs[index];
    write_picks(indexer, topk, job.row, job.line, list, count);
    if (job.tags_offset == 0) discard(Crew(), scratch.scores() + job.scores_offset, job.size);
  }
};

}  // namespace

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const Exchange& exchange, const SelectGrid& grid, void* stream) {
  launch_select(device, GroupRows{indexer, topk, scratch}, topk.k, exchange, grid, stream);
}

}  // namespace kvsieve::gpu
