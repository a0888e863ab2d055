// The scratch memory of rows that share keys. A launch uses it in one of two ways:
//
//   stored    every group's scores, if they fit; the kernel after it selects
//   streamed  each block's latest chunk of scores, and the best candidates of each row that is under way or cut
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portability.h"
#include "indexer/gpu/group_schedule.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {

// A streamed group is scored this many tiles at a time, and then each of its rows is cut down to k.
inline constexpr int kChunkTiles = 512;
inline constexpr int kChunkKeys = kChunkTiles * kTileKeys;

struct alignas(16) CutGroup {
  int row;
  int num_rows;
  int num_pieces;
};

// What a launch tells the kernel after it.
struct GroupReport {
  bool is_stored;
  std::uint32_t split_arrivals[kMaxBlocks];
  CutGroup cut_groups[kMaxBlocks];         // streamed: the one that starts in each block's share, or one with no rows
  int score_offsets[kMaxGroupLaunchRows];  // stored: by row, modulo their number
};

// It needs no clearing, and leaves the counters of Exchange alone.
class GroupScratch {
 public:
  GroupScratch() = default;
  GroupScratch(void* memory, int k, int num_blocks)
      : max_rows_(lesser(kMaxRowsInFlight / num_blocks, kMaxGroupRows)),
        piece_size_(round_up(k, 4)),
        row_pieces_size_(2 * num_blocks * piece_size_),
        scores_offset_(round_up(kSplitOffset + SplitScratch::picks_bytes(k, num_blocks), 1024)),
        pieces_offset_(scores_offset_ + num_blocks * max_rows_ * kChunkKeys * 4),
        memory_(static_cast<std::byte*>(memory)) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_rows() const { return max_rows_; }
  [[nodiscard]] std::size_t bytes() const { return pieces_offset_ + max_rows_ * row_pieces_size_ * 8; }
  [[nodiscard]] int max_stored_tiles() const { return static_cast<int>((bytes() - scores_offset_) / (kTileKeys * 4)); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE GroupReport* report() const {
    return reinterpret_cast<GroupReport*>(memory_ + Exchange::kCounterBytes);
  }

  [[nodiscard]] SplitScratch split() const { return {report()->split_arrivals, memory_ + kSplitOffset}; }

  __device__ float* scores() const { return reinterpret_cast<float*>(memory_ + scores_offset_); }

  // The rows of this block's chunk are kChunkKeys apart.
  __device__ float* chunk() const { return scores() + blockIdx.x * max_rows_ * kChunkKeys; }

  // A row's pieces lie end to end, in the room of the blocks that hold them. Before its first piece's turn, a block
  // keeps whole groups' candidates in that one's place.
  __device__ int piece_size() const { return piece_size_; }
  __device__ Candidates piece(int member, int first_block, int index) const {
    return Candidates::at(memory_ + pieces_offset_ + member * row_pieces_size_ * 8, row_pieces_size_)
        .from((2 * first_block + 1 + index) * piece_size_);
  }

 private:
  static constexpr int kMaxRowsInFlight = 864;  // 216 MiB at the largest k
  static constexpr int kSplitOffset = Exchange::kCounterBytes + sizeof(GroupReport);

  int max_rows_ = 0;
  int piece_size_ = 0;
  int row_pieces_size_ = 0;
  int scores_offset_ = 0;
  int pieces_offset_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace kvsieve::gpu
