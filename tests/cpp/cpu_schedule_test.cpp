#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "indexer/cpu/row_scorer.h"
#include "indexer/cpu/schedule.h"

namespace kvsieve::cpu {
namespace {

TEST(CpuSchedule, PiecesCoverEachRowInOrder) {
  const std::vector<int> lengths{0, 1, 769, 0, 100003, 12, 5000};
  for (const int num_threads : {1, 2, 64}) {
    const Schedule schedule = make_schedule(lengths, 0, num_threads);
    std::size_t next = 0;
    for (int row = 0; row < std::ssize(lengths); ++row) {
      int covered = 0;
      const int count = schedule.pieces.at(next).num_in_row;
      for (int index = 0; index < count; ++index) {
        const Piece& piece = schedule.pieces.at(next++);
        EXPECT_EQ(piece.row, row);
        EXPECT_EQ(piece.index, index);
        EXPECT_EQ(piece.begin, covered);
        EXPECT_EQ(piece.begin % kTileKeys, 0);
        covered = piece.end;
      }
      EXPECT_EQ(covered, lengths[row]);
    }
    EXPECT_EQ(next, schedule.pieces.size());
  }
}

TEST(CpuSchedule, OneLongRowSpreadsOverAllThreads) {
  std::vector<int> lengths(256, 10);
  lengths[100] = 1 << 20;
  for (const Piece& piece : make_schedule(lengths, 0, 16).pieces) EXPECT_LE(piece.end - piece.begin, (1 << 20) / 64);
}

TEST(CpuSchedule, SplitPiecesAreBounded) {
  for (const int num_rows : {1, 256, 511, 10000}) {
    const Schedule schedule = make_schedule(std::vector<int>(num_rows, 1 << 24), 0, 512);
    EXPECT_LE(std::ranges::count_if(schedule.pieces, [](const Piece& piece) { return piece.num_in_row > 1; }),
              Schedule::kMaxSplitPieces);
  }
}

TEST(CpuSchedule, ATinyJobStaysOnTheCallersThread) {
  EXPECT_EQ(make_schedule(std::vector<int>(4, 10), 4 * 2048, 16).num_threads, 1);
}

}  // namespace
}  // namespace kvsieve::cpu
