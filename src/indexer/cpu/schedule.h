// Cuts a batch's rows into pieces for the threads, so that one long row spreads as well as many short ones.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "indexer/cpu/row_scorer.h"

namespace kvsieve::cpu {

// The positions from `begin` to `end` of one row.
struct Piece {
  int row = 0;
  int begin = 0;  // a multiple of the grain
  int end = 0;
  int index = 0;       // among the pieces of its row, which are adjacent in the schedule
  int num_in_row = 1;  // at least 1: a row with no key to score has one empty piece
};

struct Schedule {
  // Bounds the pieces of rows that have more than one, and with them the picks that wait to be merged.
  static constexpr int kMaxSplitPieces = 1024;

  std::vector<Piece> pieces;  // by row, then by position
  int num_threads = 1;
};

// `lengths` has the number of keys to score in each row; `num_outputs` is the number of values that the call writes.
// A RowScorer needs a `grain` that is a multiple of kTileKeys.
Schedule make_schedule(std::span<const int> lengths, std::int64_t num_outputs, int num_threads, int grain = kTileKeys);

}  // namespace kvsieve::cpu
