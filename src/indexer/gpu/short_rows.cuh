// Rows of at most k keys get all of them, straight from the block table.
#pragma once

#include <cmath>

#include "cuda/team.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// A warp writes the whole of a row in which bad page ids leave holes to close.
template <class Params>
__device__ void write_packed_row(const Params& params, const TopkParams& topk, int row, int length,
                                 const TableLine& line) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += Warp::kThreads) {
    const int position = first + Warp::lane();
    const int slot = position < length ? line.slot(params.cache, position) : -1;
    const unsigned seen = __ballot_sync(Warp::kAll, slot >= 0);
    if (slot >= 0)
      write_pick(params, topk, row, count + __popc(seen & ((1U << Warp::lane()) - 1)), slot, position, -INFINITY);
    count += __popc(seen);
  }
#pragma unroll 1
  for (int i = count + Warp::lane(); i < topk.k; i += Warp::kThreads)
    write_pick(params, topk, row, i, -1, -1, -INFINITY);
}

// A warp writes entries begin .. end of a row, if it is no longer than `max_length`. A row whose scores are asked for
// only counts as short if it is empty.
template <class Params>
__device__ void write_short_row(const Params& params, const TopkParams& topk, int row, int max_length, int begin,
                                int end) {
  const PagedCache& cache = params.cache;
  const RowRange live = params.live_rows();
  const RawIndex raw_length = params.raw_length(row, live);
  const TableLine line = row >= live.begin && row < live.end ? params.table_line(row) : TableLine{};

  // The first page ids are read along with the length, not after it.
  int checked = Warp::lane() << cache.granule_shift;
  const RawIndex first_page = checked < params.max_length ? line.page(cache, checked) : no_page();
  const int length = raw_length.clamped(params.max_length);
  if (length > max_length) return;

  bool holes = checked < length && !first_page.below(cache.num_granules);
#pragma unroll 1
  while ((checked += Warp::kThreads << cache.granule_shift) < length) holes |= line.slot(cache, checked) < 0;
  if (__any_sync(Warp::kAll, holes)) {
    if (begin == 0) write_packed_row(params, topk, row, length, line);
    return;
  }

  if (cache.granule_shift >= 2 && takes_four_slots(topk, row)) {
    int* slots = topk.slots.row(row);
#pragma unroll 1
    for (int position = begin + 4 * Warp::lane(); position < end; position += 4 * Warp::kThreads) {
      const int left = length - position;
      const int slot = left > 0 ? line.slot(cache, position) : -1;
      *reinterpret_cast<int4*>(slots + position) = {slot, left > 1 ? slot + 1 : -1, left > 2 ? slot + 2 : -1,
                                                    left > 3 ? slot + 3 : -1};
    }
    return;
  }
#pragma unroll 1
  for (int position = begin + Warp::lane(); position < end; position += Warp::kThreads) {
    const bool seen = position < length;
    write_pick(params, topk, row, position, seen ? line.slot(cache, position) : -1, seen ? position : -1, -INFINITY);
  }
}

// The team writes what positions begin .. end give of a row whose scores are asked for: all that it sees, whatever
// their scores. For that it counts the keys before them.
template <class Params>
__device__ void write_scored_short_row(const Params& params, const TopkParams& topk, int row, int length,
                                       TableLine line, const float* scores, int begin, int end,
                                       Team::ScanStorage& scan_storage) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < end; first += Team::kThreads) {
    const int position = first + Team::thread();
    const int slot = position < end ? line.slot(params.cache, position) : -1;
    Team::sync();  // the scores are written, and the last scan is read
    const Team::Scan scan = Team::exclusive_sum(scan_storage, slot >= 0);
    if (slot >= 0 && position >= begin) {
      write_pick(params, topk, row, count + scan.before, slot, position, scores[position - begin]);
    }
    count += scan.total;
  }
  if (end < length) return;
#pragma unroll 1
  for (int i = count + Team::thread(); i < topk.k; i += Team::kThreads)
    write_pick(params, topk, row, i, -1, -1, -INFINITY);
}

}  // namespace kvsieve::gpu
