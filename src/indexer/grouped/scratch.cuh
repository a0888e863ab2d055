// The scratch memory of rows that share keys. A launch uses it in one of two ways:
//
//   stored    every group's scores, if they fit; the kernel after it selects
//   streamed  each block's latest chunk of scores, and the best candidates of each row that is under
//   way or cut
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "indexer/grouped/schedule.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"

namespace kvsieve::gpu {

// A row that a launch leaves to the kernel after it. Offsets count from GroupScratch::scores().
struct alignas(16) GroupJob {
  int row;   // -1 if there is nothing to do
  int size;  // 0 if it has no scores to pick from
  int scores_offset;
  int tags_offset;  // 0 if the scores are the whole row
  TableLine line;
};

struct GroupJobs {
  int count;
  GroupJob jobs[kMaxGroupLaunchRows];
};

// It follows the Exchange, and needs no clearing.
class GroupScratch {
 public:
  static constexpr int kMaxLargeGroupK = 2048;  // above it, the pieces leave no room for larger groups

  GroupScratch() = default;

  // With less room than it would take, its chunks are shorter. The workspace is sized for groups of the usual size.
  GroupScratch(void* memory, int k, int num_blocks, std::size_t room_bytes = SIZE_MAX, int group_rows = kUsualGroupRows)
      : memory_(static_cast<std::byte*>(memory)) {
    const int usual_rows = lesser(kMaxRowsInFlight / num_blocks, kUsualGroupRows);
    max_rows_ = k <= kMaxLargeGroupK ? greater(lesser(group_rows, 2 * usual_rows), usual_rows) : usual_rows;
    piece_size_ = round_up(k, 4);
    row_pieces_size_ = 2 * num_blocks * piece_size_;
    const int tile_bytes = num_blocks * max_rows_ * kTileKeys * 4;
    const int pieces_bytes = max_rows_ * row_pieces_size_ * 8;
    const WorkspacePart jobs = Exchange(memory, k, num_blocks).last_part().then(sizeof(GroupJobs));
    jobs_offset_ = jobs.offset;

    // The chunks get what room is left. Stored scores take all that follows the jobs.
    scores_offset_ = jobs.then(0, kScoresAlignment).offset;
    const int fixed_bytes = scores_offset_ + pieces_bytes;
    bytes_ = lesser(fixed_bytes + kMaxChunkTiles * tile_bytes,
                    static_cast<int>(lesser<std::size_t>(room_bytes - kFlagBytes, kMaxBytes)));
    chunk_tiles_ = (bytes_ - fixed_bytes) / tile_bytes;
    pieces_offset_ = jobs.then(chunk_tiles_ * tile_bytes, kScoresAlignment).then(pieces_bytes).offset;
  }

  // Shortens the chunks, to make room for a second scratch. That has jobs and pieces of its own, for this `k`, and one
  // score for each 1 << shift of these. It keeps that at the offset of those, shifted.
  [[nodiscard]] GroupScratch split_off(int k, int shift) {
    GroupScratch second = *this;
    second.piece_size_ = round_up(k, 4);
    second.row_pieces_size_ = row_pieces_size_ / piece_size_ * second.piece_size_;
    const int pieces_bytes = max_rows_ * second.row_pieces_size_ * 8;
    const int fixed_bytes = static_cast<int>(sizeof(GroupJobs)) + kScoresAlignment + pieces_bytes;
    const int chunks_bytes = pieces_offset_ - scores_offset_;
    const int tile_bytes = chunks_bytes / chunk_tiles_;

    chunk_tiles_ = (chunks_bytes - fixed_bytes) / (tile_bytes + (tile_bytes >> shift));
    const int freed_bytes = chunks_bytes - chunk_tiles_ * tile_bytes;
    pieces_offset_ -= freed_bytes;
    bytes_ -= freed_bytes;

    second.jobs_offset_ = bytes_;
    second.scores_offset_ = WorkspacePart{bytes_, sizeof(GroupJobs)}.then(0, kScoresAlignment).offset;
    second.pieces_offset_ = second.bytes_ - pieces_bytes;
    return second;
  }

  // It ends the workspace, and tells decode_kernel whether grouped_kernel has taken the rows of a prefix order.
  [[nodiscard]] WorkspacePart flag_part() const { return WorkspacePart{0, bytes_}.then(kFlagBytes, 16); }

  [[nodiscard]] int max_stored_tiles() const { return (bytes_ - scores_offset_) / (kTileKeys * 4); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_rows() const { return max_rows_; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE GroupJobs* jobs() const {
    return reinterpret_cast<GroupJobs*>(memory_ + jobs_offset_);
  }

  __device__ float* scores() const { return reinterpret_cast<float*>(memory_ + scores_offset_); }
  __device__ int offset_of(const void* array) const {
    return static_cast<int>(static_cast<const float*>(array) - scores());
  }

  // A streamed group is scored a chunk at a time, and then each of its rows is cut down to k.
  __device__ int chunk_tiles() const { return chunk_tiles_; }
  __device__ int chunk_keys() const { return chunk_tiles_ * kTileKeys; }
  __device__ float* chunk() const { return scores() + blockIdx.x * max_rows_ * chunk_keys(); }

  // A row's pieces lie end to end, in the room of the blocks that hold them. Before its first piece's turn, a block
  // keeps whole groups' candidates in that one's place.
  __device__ int piece_size() const { return piece_size_; }
  __device__ Candidates piece(int member, int first_block, int index) const {
    return Candidates::at(memory_ + pieces_offset_ + member * row_pieces_size_ * 8, row_pieces_size_)
        .from((2 * first_block + 1 + index) * piece_size_);
  }

 private:
  static constexpr int kFlagBytes = 16;
  static constexpr int kMaxBytes = (240 << 20) - 1024;  // leaves room for the flag
  static constexpr int kMaxRowsInFlight = 864;          // at the largest k, their pieces take half of that
  static constexpr int kMaxChunkTiles = 1024;
  static constexpr int kScoresAlignment = 1024;

  std::byte* memory_ = nullptr;
  int bytes_ = 0;
  int max_rows_ = 0;
  int chunk_tiles_ = 0;
  int piece_size_ = 0;
  int row_pieces_size_ = 0;
  int jobs_offset_ = 0;
  int scores_offset_ = 0;
  int pieces_offset_ = 0;
};

}  // namespace kvsieve::gpu
