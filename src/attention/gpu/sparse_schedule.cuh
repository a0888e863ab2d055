// Finds a block's work items in sparse attention. Rows are about equally long, so the host has chosen their pieces, and
// the blocks take the items in turn.
#pragma once

#include "attention/gpu/places.cuh"
#include "attention/gpu/work_item.cuh"
#include "common/portability.h"
#include "common/team.cuh"

namespace kvsieve::gpu {

// Lives in shared memory, and has the methods of DenseSchedule. With kTrims an item ends at its last seen key, for a
// kernel that cannot pass over empty tiles.
template <int kTileQueries, int kTileKeys, bool kTrims>
class SparseSchedule {
 public:
  // Whether first() reads global memory.
  __device__ static bool reads(const SparseLaunch& params) {
    return kTrims || params.lists[0].counts.data != nullptr || params.lists[1].counts.data != nullptr;
  }

  template <class Spare>
  __device__ void first(const SparseLaunch& params, Spare&, WorkItem& item) {
    if (Warp::uniform_index() != 0) return;
    find(params, blockIdx.x, item);
  }

  __device__ void next(const SparseLaunch& params, WorkItem& item) {
    const unsigned index = index_ + gridDim.x;
    __syncwarp();  // every lane has read it
    if (index < params.num_items) return find(params, index, item);
    item.num_queries = 0;
  }

 private:
  // Neighbouring items share keys.
  __device__ void find(const SparseLaunch& params, int index, WorkItem& target) {
    const int row_piece = params.query_tiles.quotient(index);
    const int row = params.pieces.quotient(row_piece);
    const int piece = row_piece - row * params.pieces;
    const int first_head = (index - row_piece * params.query_tiles) * kTileQueries;
    const int first_query = row * params.num_heads + first_head;

    const int first_count = params.lists[0].count(row);
    const int length = first_count + params.lists[1].count(row);
    const int piece_keys =
        params.pieces.quotient(ceil_div<unsigned>(length, kTileKeys) + params.pieces - 1) * kTileKeys;
    WorkItem item{.request = {.first_row = row, .num_rows = 1, .length = first_count},
                  .first_query = first_query,
                  .num_queries = lesser(params.num_heads - first_head, kTileQueries),
                  .first_key = piece * piece_keys,
                  .end_key = lesser((piece + 1) * piece_keys, length),
                  .piece = piece,
                  .num_pieces = params.pieces,
                  .first_partial = first_query * params.pieces + piece};
    if (kTrims) trim(params, item);
    item.common_end = item.end_key;
    target = item;
    index_ = index;
  }

  __device__ static void trim(const SparseLaunch& params, WorkItem& item) {
    constexpr int kEach = 8;
#pragma unroll 1
    for (; item.end_key > item.first_key; item.end_key -= kEach * Warp::kThreads) {
      int end = 0;
#pragma unroll
      for (int i = kEach - 1; i >= 0; --i) {
        const int position = greater(item.end_key - 1 - i * Warp::kThreads - Warp::lane(), item.first_key);
        if (KeyPlace<SparseLaunch>(params, item, position).is_seen(params)) end = position + 1;
      }
      end = __reduce_max_sync(Warp::kAll, end);
      if (end == 0) continue;
      item.end_key = end;
      return;
    }
  }

  unsigned index_;
};

}  // namespace kvsieve::gpu
