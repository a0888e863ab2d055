#include "topk/route.h"

#include <algorithm>
#include <bit>

#include "cuda/workspace.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {
namespace {

using Kernel = TopkRoute::Kernel;

// Two blocks of select_kernel that bracket their rows take all of an SM with so much for one.
constexpr std::size_t kMinPairBytes = 226 * 1024;

// A block with an SM to itself has the longer list that wider rows need.
constexpr int kMaxPairedWidth = 48 * 1024;

// Quarters of a team take longer for a row than one_pass_kernel, and less time in all.
constexpr int kMinQuarteredRowsPerSm = 8;
constexpr int kMaxQuarteredK = 2048;

int power_of_two(int least) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(least))); }

TopkRoute tournament(const TopkShape& shape, const Card& card) {
  constexpr int kWarpThreads = 32;
  const int least_heats = power_of_two(std::max(2 * shape.k, kWarpThreads));
  const int least_threads = power_of_two(ceil_div(shape.width, kTournamentScores));
  const bool has_many_rows = shape.num_rows > card.tuning.max_four_lane_rows_per_sm * card.facts.num_sms;
  const int lanes = has_many_rows && least_threads <= least_heats ? 1 : 4;
  return {.kernel = Kernel::kTournament,
          .blocks = shape.num_rows,
          .threads = std::max(least_threads, lanes * least_heats),
          .heat_lanes = lanes};
}

}  // namespace

bool may_split(int num_rows, int width, int num_sms) {
  return width > kMaxOnePassWidth && num_rows < max_blocks(num_sms);
}

TopkRoute route_topk(const TopkShape& shape, const Card& card) {
  const int rows = shape.num_rows;
  if (shape.k <= kMaxTournamentK && shape.width <= kMaxTournamentThreads * kTournamentScores)
    return tournament(shape, card);
  const bool brackets = shape.has_targets && card.facts.max_shared_bytes >= kMinPairBytes;
  const bool is_quartered = brackets && card.is_whole() && rows >= kMinQuarteredRowsPerSm * card.sms &&
                            shape.width > kMaxOnePassWidth / 2 && shape.k <= kMaxQuarteredK;
  if (shape.width <= kMaxOnePassWidth && !shape.fills && !is_quartered) {
    return {.kernel = Kernel::kOnePass, .blocks = rows, .fits_in_pairs = rows <= 2 * card.facts.num_sms};
  }
  const Tuning& tuning = card.tuning;
  const bool splits = shape.may_split && may_split(rows, shape.width, card.sms);
  if (splits && !shape.fills && shape.k <= kMaxOnePassWidth) {
    // A row of only two long pieces takes one block of select_kernel less time.
    const int short_pieces = ceil_div(lesser(shape.width, int{kMaxRowLength}), kMaxOnePassWidth);
    const bool has_long_pieces = rows * short_pieces > max_blocks(card.sms) && short_pieces > 4 &&
                                 card.facts.max_shared_bytes >= kLongPieceBytes;
    const int runs = has_long_pieces ? 2 : 1;
    if (const int pieces = ceil_div(short_pieces, runs); pieces < kMaxBlocks && rows * pieces <= max_blocks(card.sms)) {
      return {.kernel = Kernel::kOnePassPieces,
              .blocks = rows * pieces,
              .row_pieces = pieces,
              .piece_runs = runs,
              .clears = !shape.workspace_is_clean};
    }
  }
  if (splits && shape.width >= tuning.min_planned_width) {
    const int blocks =
        std::min(max_blocks(card.sms), rows * (lesser(shape.width, int{kMaxRowLength}) / tuning.min_piece_size + 2));
    return {.blocks = blocks,
            .grid = {blocks, tuning.min_split_size, tuning.min_piece_size},
            .clears = !shape.workspace_is_clean};
  }
  // Blocks that bracket stay for several rows, so that they can prefetch the next or take some at once.
  const bool is_paired = card.pairs_rows(rows) && (!brackets || shape.width <= kMaxPairedWidth);
  const int blocks = is_paired && !brackets ? rows : std::min(rows, (is_paired ? 2 : 1) * card.sms);
  return {.blocks = blocks, .grid = {blocks}};
}

}  // namespace kvsieve::gpu
