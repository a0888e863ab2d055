// From the shapes of a call that selects from given scores, and a card, to its launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/card.h"
#include "select/sizes.h"

namespace kvsieve::gpu {

// What the kernels can hold.
inline constexpr int kMaxTournamentK = 64;
inline constexpr int kMaxTournamentThreads = 512;
inline constexpr int kTournamentScores = 16;  // the most for each thread
inline constexpr int kMaxOnePassWidth = 4096;
inline constexpr std::size_t kLongPieceBytes = 120 * 1024;  // of shared memory, for a piece of twice that width

struct TopkShape {
  int num_rows = 0;  // at least 1
  int width = 0;
  int k = 0;
  bool fills = false;
  bool may_split = true;  // there is a workspace, and a piece can write its part of the output
  bool workspace_is_clean = false;
  bool has_targets = true;  // the outputs have the form of a RowTarget, so that BracketSelect can take the rows
};

struct TopkRoute {
  enum class Kernel : std::uint8_t { kTournament, kOnePass, kOnePassPieces, kSelect };

  Kernel kernel = Kernel::kSelect;
  int blocks = 0;
  int threads = 0;             // tournament
  int heat_lanes = 0;          // tournament
  bool fits_in_pairs = false;  // one pass: two blocks on each SM take all rows
  int row_pieces = 1;          // one pass in pieces: the blocks that share a row
  int piece_runs = 1;          // one pass in pieces: how many times kMaxOnePassWidth a piece has
  SelectGrid grid = {};        // select
  bool clears = false;         // the workspace's zeros must be cleared first
};

TopkRoute route_topk(const TopkShape& shape, const Card& card);

// What holds for some SMs holds for more, so a workspace for the card serves any budget.
bool may_split(int num_rows, int width, int num_sms);

}  // namespace kvsieve::gpu
