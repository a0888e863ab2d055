// The scratch memory of rows that share keys: each block's latest scores, and the pieces of cut groups.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portability.h"
#include "indexer/gpu/group_schedule.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"

namespace kvsieve::gpu {

// A group is scored this many tiles at a time, and then each of its rows is cut down to k.
inline constexpr int kChunkTiles = 512;
inline constexpr int kChunkKeys = kChunkTiles * kTileKeys;

// What a block leaves for the merge about the cut group that starts in its share.
struct alignas(16) CutGroup {
  int row;
  int num_rows;  // 0 if there is none
  int num_pieces;
  int piece_size;  // the candidates of each row in each piece, padded with placeholders
};

// It needs no clearing, and leaves the counters of Exchange alone.
class GroupScratch {
 public:
  GroupScratch() = default;
  GroupScratch(void* memory, int k, int num_blocks)
      : memory_(static_cast<std::byte*>(memory)),
        num_blocks_(num_blocks),
        max_rows_(lesser(kMaxRowsInFlight / num_blocks, kMaxGroupRows)),
        piece_capacity_(round_up(k, 4)) {}

  [[nodiscard]] int max_rows() const { return max_rows_; }
  [[nodiscard]] std::size_t bytes() const { return pieces_offset(max_rows_); }

  __device__ CutGroup& cut_group(int block) const { return reinterpret_cast<CutGroup*>(memory_ + kCutsOffset)[block]; }

  // The rows of this block's chunk are kChunkKeys apart.
  __device__ float* chunk() const {
    return reinterpret_cast<float*>(memory_ + kChunksOffset) + blockIdx.x * max_rows_ * kChunkKeys;
  }

  // The first piece of a group's row. Before that piece's turn, the block keeps whole groups' candidates there.
  __device__ Candidates first_piece(int member, int first_block) const {
    return pieces(member).from(first_block * piece_capacity_);
  }

  // The other pieces lie end to end, in the room of the blocks that hold them.
  __device__ Candidates later_pieces(int member, int first_block) const {
    return pieces(member).from((num_blocks_ + first_block + 1) * piece_capacity_);
  }

 private:
  static constexpr int kMaxRowsInFlight = 864;  // 216 MiB at the largest k
  static constexpr int kCutsOffset = Exchange::kCounterBytes;
  static constexpr int kChunksOffset = round_up<int>(kCutsOffset + kMaxBlocks * sizeof(CutGroup), 1024);

  KVSIEVE_HOST_DEVICE int pieces_offset(int member) const {
    return kChunksOffset + num_blocks_ * (max_rows_ * kChunkKeys * 4 + member * 2 * piece_capacity_ * 8);
  }

  __device__ Candidates pieces(int member) const {
    return Candidates::at(memory_ + pieces_offset(member), 2 * num_blocks_ * piece_capacity_);
  }

  std::byte* memory_ = nullptr;
  int num_blocks_ = 0;
  int max_rows_ = 0;
  int piece_capacity_ = 0;
};

}  // namespace kvsieve::gpu
