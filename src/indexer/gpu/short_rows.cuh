// Rows of at most k keys get all of them, straight from the block table.
#pragma once

#include <cmath>

#include "common/ptx.cuh"
#include "common/team.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// A warp writes the whole of a row in which bad page ids leave holes to close.
__device__ inline void write_packed_row(const IndexerParams& params, const TopkParams& topk, int row, int length,
                                        const TableLine& line) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += Warp::kThreads) {
    const int position = first + Warp::lane();
    const int slot = position < length ? line.slot(params.cache, position) : -1;
    const unsigned seen = __ballot_sync(Warp::kAll, slot >= 0);
    if (slot >= 0) write_pick(topk, row, count + __popc(seen & ((1U << Warp::lane()) - 1)), slot, position, -INFINITY);
    count += __popc(seen);
  }
#pragma unroll 1
  for (int i = count + Warp::lane(); i < topk.k; i += Warp::kThreads) write_pick(topk, row, i, -1, -1, -INFINITY);
}

// Asks for the start of a row's table line, so that it need not wait for the row's length to arrive.
__device__ __forceinline__ void prefetch_table_line(const IndexerParams& params, int row) {
  const bool line_is_row = params.q_indptr.data == nullptr && params.table_rows.data == nullptr;
  if (line_is_row && Warp::lane() << params.cache.page_shift < params.max_length) {
    ptx::prefetch_to_l1(params.table.shifted(row * params.table_line_stride).address(Warp::lane()));
  }
}

// A warp writes entries begin .. end of a row. A row whose scores are asked for only comes here if it is empty.
__device__ inline void write_short_row(const IndexerParams& params, const TopkParams& topk, int row, int length,
                                       int begin, int end) {
  const PagedCache& cache = params.cache;
  const TableLine line = length > 0 ? params.table_line(row) : TableLine{};

  bool holes = false;
#pragma unroll 1
  for (int page = Warp::lane(); page << cache.page_shift < length; page += Warp::kThreads) {
    holes |= line.slot(cache, page << cache.page_shift) < 0;
  }
  if (__any_sync(Warp::kAll, holes)) {
    if (begin == 0) write_packed_row(params, topk, row, length, line);
    return;
  }

  if (cache.page_shift >= 2 && takes_four_slots(topk, row)) {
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
    write_pick(topk, row, position, seen ? line.slot(cache, position) : -1, seen ? position : -1, -INFINITY);
  }
}

}  // namespace kvsieve::gpu
