// The scratch memory through which the pieces of a row reach the block that merges them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "select/candidate_list.cuh"
#include "select/row_pieces.cuh"

namespace kvsieve::gpu {

// A block is the first block of at most one cut row, which therefore names the row's counter and shortlists. It holds
// at most two pieces: the first piece of that row, and a later piece of an earlier row.
class Exchange {
 public:
  Exchange() = default;
  Exchange(void* memory, int k, int num_blocks)
      : memory_(static_cast<std::byte*>(memory)),
        num_blocks_(num_blocks),
        shortlists_capacity_(greater(kWholeMergeSize, max_shortlists_size(k, num_blocks))),
        piece_capacity_(max_piece_size(k)) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE WorkspacePart pieces_part() const {
    return shortlists_part().then(2 * num_blocks_ * 8 * piece_capacity_);
  }

  // How many of the row's pieces are published.
  __device__ std::uint32_t* arrivals(const RowPieces& row) const {
    return counters_part().in<std::uint32_t>(memory_) + row.first_block();
  }

  // The worst score on a piece's shortlist.
  __device__ float* cutoff(const RowPieces& row, int piece) const {
    return cutoffs_part().in<float>(memory_) + piece_index(row, piece);
  }

  __device__ Candidates shortlists(const RowPieces& row) const {
    return Candidates::at(memory_ + shortlists_offset(row.first_block()), shortlists_capacity_);
  }

  __device__ Candidates whole_piece(const RowPieces& row, int piece) const {
    return Candidates::at(memory_ + piece_offset(piece_index(row, piece)), piece_capacity_);
  }

  // Once the shortlists are read, their room takes the picks so far, laid out as a piece is.
  __device__ Candidates saved_picks(const RowPieces& row) const {
    return Candidates::at(shortlists(row).scores, piece_capacity_);
  }

  // How many entries after a row's first piece this one starts.
  __device__ int piece_distance(int piece) const { return greater(2 * piece - 1, 0) * 2 * piece_capacity_; }

 private:
  KVSIEVE_HOST_DEVICE static constexpr WorkspacePart cutoffs_part() {
    return counters_part().then(2 * kMaxBlocks * sizeof(float));
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE WorkspacePart shortlists_part() const {
    return cutoffs_part().then(num_blocks_ * 8 * shortlists_capacity_);
  }

  __device__ static int piece_index(const RowPieces& row, int piece) {
    return 2 * (row.first_block() + piece) + (piece == 0 ? 1 : 0);
  }

  KVSIEVE_HOST_DEVICE int shortlists_offset(int block) const {
    return shortlists_part().offset + block * 8 * shortlists_capacity_;
  }
  KVSIEVE_HOST_DEVICE int piece_offset(int index) const { return pieces_part().offset + index * 8 * piece_capacity_; }

  std::byte* memory_ = nullptr;
  int num_blocks_ = 0;
  int shortlists_capacity_ = 0;
  int piece_capacity_ = 0;
};

}  // namespace kvsieve::gpu
