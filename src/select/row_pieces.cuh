// How a row is cut between blocks, and what each block hands over. Every block derives the same numbers from the
// lengths alone, so none of them has to be exchanged.
#pragma once

#include <cmath>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "select/sizes.h"

namespace kvsieve::gpu {

// A piece is cut down to k candidates before its last tiles, while these are still on their way from memory.
inline constexpr int kTailTiles = 12;

// Rows with at most this many candidates in all are merged whole: shortlists would cost more than they save.
inline constexpr int kWholeMergeSize = 8192;

// The most candidates that a piece ends with.
KVSIEVE_HOST_DEVICE constexpr int max_piece_size(int k) { return round_up(k, 4) + kTailTiles * kTileKeys; }

// The length of a shortlist that would hold `expected` picks on average if the picks were spread evenly over the row:
// four standard deviations more, and a quarter for mild trends.
KVSIEVE_HOST_DEVICE float shortlist_length(float expected) { return 1.25F * expected + 4.0F * sqrtf(expected) + 4.0F; }

// An upper bound on a row's shortlists together. Equal pieces give the most, since shortlist_length is concave.
inline int max_shortlists_size(int k, int num_blocks) {
  const float each = shortlist_length(static_cast<float>(k) / static_cast<float>(num_blocks)) + 4.0F;
  return round_up(static_cast<int>(each * static_cast<float>(num_blocks)) + 4, 4);
}

// A cut row's pieces go to neighbouring blocks, in position order. All but the first and last fill a block's share.
// Every size is a multiple of four.
class RowPieces {
 public:
  RowPieces() = default;

  // The row covers `num_tiles` from `first_tile` of a sequence that is cut every `share_tiles`.
  __device__ RowPieces(int first_tile, int num_tiles, int share_tiles, int k, int list_capacity) {
    const auto block_of = [&](unsigned tile) { return static_cast<int>(tile / static_cast<unsigned>(share_tiles)); };
    first_block_ = block_of(first_tile);
    const int last_block = block_of(first_tile + num_tiles - 1);
    count_ = last_block - first_block_ + 1;

    const int tiles[3] = {(first_block_ + 1) * share_tiles - first_tile, share_tiles,
                          first_tile + num_tiles - last_block * share_tiles};
#pragma unroll
    for (int i = 0; i < 3; ++i)
      offered_[i] = size_[i] = lesser(lesser(tiles[i], num_tiles) * kTileKeys, max_piece_size(k));
    if (total_offered() <= lesser(kWholeMergeSize, list_capacity)) return;

    const float picks_per_tile = __fdividef(static_cast<float>(k), static_cast<float>(num_tiles));
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int length = static_cast<int>(shortlist_length(picks_per_tile * static_cast<float>(tiles[i])));
      offered_[i] = lesser(size_[i], round_up(lesser(length, k), 4));
    }
  }

  __device__ int count() const { return count_; }
  __device__ int first_block() const { return first_block_; }

  // The candidates that a piece ends with, and how many of the best of them are on its shortlist.
  __device__ int size(int piece) const { return of(size_, piece); }
  __device__ int offered(int piece) const { return of(offered_, piece); }
  __device__ int largest_size() const { return size_[1]; }

  // Whether a piece can hold picks that are not on its shortlist.
  __device__ bool withholds(int piece, int k) const { return offered(piece) < lesser(size(piece), k); }

  // A row's shortlists lie end to end.
  __device__ int offered_before(int piece) const { return piece == 0 ? 0 : offered_[0] + (piece - 1) * offered_[1]; }
  __device__ int total_offered() const { return offered_[0] + (count_ - 2) * offered_[1] + offered_[2]; }

 private:
  __device__ int of(const int (&values)[3], int piece) const {
    return values[piece == 0 ? 0 : (piece == count_ - 1 ? 2 : 1)];
  }

  int first_block_;
  int count_;
  int size_[3];  // for the first piece, a middle one and the last
  int offered_[3];
};

}  // namespace kvsieve::gpu
