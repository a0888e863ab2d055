// Finds a block's work items in sparse attention. Rows are about equally long, so the host has chosen their pieces, and
// the blocks take the items in turn.
#pragma once

#include "attention/gpu/places.cuh"
#include "attention/gpu/two_ways.cuh"
#include "attention/gpu/work_item.cuh"
#include "base/portability.h"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

// The item for one tile of a row's heads, or for a group of rows. It has no keys yet.
template <int kTileQueries, class Launch>
__device__ __forceinline__ WorkItem sparse_item(const Launch& params, int row, int tile, int piece) {
  int first_query = row * params.num_heads + tile * kTileQueries;
  int num_queries = lesser(params.num_heads - tile * kTileQueries, kTileQueries);
  if constexpr (kIsUnion<Launch>) {
    first_query = row * params.group_rows * params.num_heads;
    num_queries = lesser(params.num_rows - row * params.group_rows, params.group_rows) * params.num_heads;
  }
  return {.request = {.first_row = row, .num_rows = 1},
          .first_query = first_query,
          .num_queries = num_queries,
          .piece = piece,
          .num_pieces = params.pieces,
          .first_partial = first_query * params.pieces + piece};
}

template <int kTileKeys, class Launch>
__device__ __forceinline__ void give_keys(const Launch& params, WorkItem& item) {
  const int row = item.request.first_row;
  int length;
  if constexpr (kIsUnion<Launch>) {
    length = params.unions.lengths[row];
  } else {
    item.request.length = params.lists[0].count(row);
    length = item.request.length + params.lists[1].count(row);
  }
  const int piece_keys = params.pieces.quotient(ceil_div<unsigned>(length, kTileKeys) + params.pieces - 1) * kTileKeys;
  item.first_key = item.piece * piece_keys;
  item.end_key = item.common_end = lesser(item.first_key + piece_keys, length);
}

// While the counts are read. A thread takes eight of the row's first entries.
__device__ __forceinline__ void warm_slots(const SlotList& list, int row, int thread) {
  const int entry = 8 * thread;
  if (entry < list.width)
    ptx::prefetch_to_l1(list.slots.shifted(row * list.row_stride + entry * list.slots.stride).data);
}

// Lives in shared memory, and has the methods of DenseSchedule. With kTrims an item ends at its last seen key, for a
// kernel that cannot pass over empty tiles.
template <class Launch, int kTileQueries, int kTileKeys, bool kTrims>
class SparseSchedule {
 public:
  // Whether first() reads global memory.
  __device__ static bool reads(const Launch& params) {
    return kTrims || params.votes.values != nullptr || params.lists[0].counts.data != nullptr ||
           params.lists[1].counts.data != nullptr;
  }

  template <class Spare>
  __device__ void first(const Launch& params, Spare&, WorkItem& item) {
    if (Warp::uniform_index() != 0) return;
    if (params.votes.values == nullptr || takes_batch(params)) return find(params, blockIdx.x, item);
    item.num_queries = 0;
  }

  __device__ void next(const Launch& params, WorkItem& item) {
    const unsigned index = index_ + gridDim.x;
    __syncwarp();  // every lane has read it
    if (index < params.num_items) return find(params, index, item);
    item.num_queries = 0;
  }

  // By threads 0 .. 127 of Hopper's kernels. Sends for the queries and the first slots of the item that follows this
  // one.
  __device__ static void prefetch_after(const Launch& params, const WorkItem& item, int thread) {
    constexpr int kLanes = 128 / kTileQueries;
    const int row = item.request.first_row;
    const unsigned own_tile = static_cast<unsigned>(item.first_query - row * params.num_heads) / kTileQueries;
    const unsigned index = (row * params.pieces + item.piece) * params.query_tiles + own_tile + gridDim.x;
    if (index >= params.num_items) return;
    const WorkItem next = queries_of(params, index);
    const SlotList& list = params.lists[0];
    if (const int entry = 32 * thread; entry < list.width)
      ptx::prefetch_to_l2(
          list.slots.shifted(next.request.first_row * list.row_stride + entry * list.slots.stride).data);
    const std::uint16_t* latent = query_vector(params, params.queries.latent, next, thread / kLanes);
    const std::uint16_t* rope = query_vector(params, params.queries.rope, next, thread / kLanes);
    for (int i = 0; i < HalfToken::kLatentValues && latent != nullptr; i += 64 * kLanes)
      ptx::prefetch_to_l2(latent + i + thread % kLanes * 64);
    if (rope != nullptr) ptx::prefetch_to_l2(rope);
  }

 private:
  // Of two launches, the one that does tells the merge what it leaves.
  __device__ static bool takes_batch(const Launch& params) {
    if (!kIsSecondWay<Launch> && second_way_wins(params.votes)) return false;
    if (blockIdx.x == 0)
      *params.scratch.num_partials = params.pieces > 1 ? params.num_rows * params.num_heads * params.pieces : 0;
    return true;
  }

  // Neighbouring items share their keys.
  __device__ static WorkItem queries_of(const Launch& params, int index) {
    const int row_piece = params.query_tiles.quotient(index);
    const int row = params.pieces.quotient(row_piece);
    return sparse_item<kTileQueries>(params, row, index - row_piece * params.query_tiles,
                                     row_piece - row * params.pieces);
  }

  __device__ void find(const Launch& params, int index, WorkItem& target) {
    WorkItem item = queries_of(params, index);
    give_keys<kTileKeys>(params, item);
    if constexpr (kTrims && !kIsUnion<Launch>) trim(params, item);
    item.common_end = item.end_key;
    target = item;
    index_ = index;
  }

  __device__ static void trim(const SparseLaunch& params, WorkItem& item) {
    constexpr int kEach = 4;
    if (item.end_key <= item.first_key || KeyPlace<SparseLaunch>(params, item, item.end_key - 1).is_seen(params))
      return;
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
