// Checked arguments of merge_candidates as the back ends take them, and the one reading that they share.
#pragma once

#include <cstdint>

#include "base/divisor.h"
#include "base/index_array.h"
#include "base/portability.h"
#include "kvsieve/distributed.h"
#include "kvsieve/limits.h"

namespace kvsieve {

// Above every global position.
inline constexpr int kPositionLimit = (2 * kMaxRanks - 1) * kMaxRowLength;

// [ranks, rows, k] or [rows, k], with a row's elements adjacent. Strides count elements.
template <class T>
struct RankRows {
  T* data = nullptr;  // null for an optional output that is left out
  std::int64_t row_stride = 0;
  std::int64_t rank_stride = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE T* row(int index, int rank = 0) const {
    return data + index * row_stride + rank * rank_stride;
  }
};

// A row's candidates are numbered rank by rank: candidate c is entry c % k of rank c / k.
struct CandidateParams {
  int num_ranks = 0;
  int num_rows = 0;
  Divisor k;
  int rank = 0;
  bool is_interleaved = false;
  Divisor interleave;

  RankRows<const std::int32_t> positions;
  RankRows<const float> scores;
  IndexArray lengths;  // of row 0, by rank
  std::int64_t lengths_row_stride = 0;
  RankRows<const std::int32_t> slots;

  RankRows<std::int32_t> out;
  RankRows<std::int32_t> out_counts;
  RankRows<std::int32_t> out_positions;
  RankRows<float> out_scores;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int num_candidates() const { return num_ranks * k; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE IndexArray lengths_of(int row) const {
    return lengths.shifted(row * lengths_row_stride);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const float& score(int row, int candidate) const {
    return scores.row(row, k.quotient(candidate))[k.remainder(candidate)];
  }

  // Negative for padding.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int local_position(int row, int candidate) const {
    return positions.row(row, k.quotient(candidate))[k.remainder(candidate)];
  }

  // Where a rank's key is in the whole request. `keys_before` is the sum of the lower ranks' lengths.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int global_position(int owner, int local, int keys_before) const {
    const int position = lesser(greater(local, 0), kMaxRowLength - 1);
    if (!is_interleaved) return keys_before + position;
    return position + (interleave.quotient(position) * (num_ranks - 1) + owner) * interleave;
  }
};

}  // namespace kvsieve
