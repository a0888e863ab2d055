// A block's items, which each of its warps works out for itself.
#pragma once

#include "attention/gpu/sparse_schedule.cuh"
#include "attention/hopper/sliced/storage.cuh"

namespace kvsieve::hopper::sliced {

using gpu::SparseLaunch;

// The item's queries. Neighbouring clusters share their keys.
template <int kHeads>
__device__ __forceinline__ gpu::WorkItem item_at(const SparseLaunch& params, int index) {
  const int cluster = params.pieces.quotient(index);
  const int row = params.query_tiles.quotient(cluster);
  return gpu::sparse_item<kHeads>(params, row, cluster - row * params.query_tiles, index - cluster * params.pieces);
}

// An item's share of its row's tiles. The second list starts a tile of its own. Made by whole warps.
class ItemTiles {
 public:
  __device__ ItemTiles(const SparseLaunch& params, const gpu::WorkItem& item)
      : row_(item.request.first_row),
        counts_{Warp::uniform(params.lists[0].count(row_)), Warp::uniform(params.lists[1].count(row_))} {
    const int tiles = first_extra() + ceil_div<unsigned>(counts_[1], kKeys);
    first_ = params.pieces.quotient(item.piece * tiles);
    size_ = params.pieces.quotient((item.piece + 1) * tiles) - first_;
  }

  __device__ int size() const { return size_; }

  // Of one list.
  __device__ int size(bool is_extra) const {
    const int first_size = lesser(greater(first_extra() - first_, 0), size_);
    return is_extra ? size_ - first_size : first_size;
  }

  // Past the row's last tile, keys are unseen.
  __device__ gpu::KeyPlace<SparseLaunch> place(const SparseLaunch& params, int tile, int key) const {
    const int start = first_extra() * kKeys;
    const int position = (first_ + tile) * kKeys + key;
    return {params,
            {.request = {.first_row = row_, .length = start},
             .end_key = position < start ? counts_[0] : start + counts_[1]},
            position};
  }

 private:
  __device__ int first_extra() const { return ceil_div<unsigned>(counts_[0], kKeys); }

  int row_;
  int counts_[2];
  int first_;
  int size_;
};

// Calls work(item) for each.
template <int kHeads, class Work>
__device__ __forceinline__ void for_items(const SparseLaunch& params, Work work) {
  int index = static_cast<int>(blockIdx.x);
  gpu::WorkItem item = item_at<kHeads>(params, index);
  gpu::wait_for_earlier_kernels();
  if (params.votes.values != nullptr && gpu::second_way_wins(params.votes)) return;
#pragma unroll 1
  while (true) {
    work(item, index);
    index += static_cast<int>(gridDim.x);
    if (index >= params.num_items) return;
    item = item_at<kHeads>(params, index);
  }
}

}  // namespace kvsieve::hopper::sliced
