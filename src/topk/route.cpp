#include "topk/route.h"

#include <algorithm>
#include <bit>

#include "cuda/workspace.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {
namespace {

using Kernel = TopkRoute::Kernel;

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
  if (shape.width <= kMaxOnePassWidth && !shape.fills) {
    return {.kernel = Kernel::kOnePass, .blocks = rows, .fits_in_pairs = rows <= 2 * card.facts.num_sms};
  }
  const Tuning& tuning = card.tuning;
  const bool splits = shape.may_split && may_split(rows, shape.width, card.sms);
  const bool holds_two = card.is_whole() && card.facts.max_shared_bytes >= 2 * kOnePassPieceBytes;
  const int pieces = ceil_div(lesser(shape.width, int{kMaxRowLength}), kMaxOnePassWidth);
  if (splits && !shape.fills && shape.k <= kMaxOnePassWidth && pieces < kMaxBlocks &&
      rows * pieces <= (holds_two ? 2 : 1) * max_blocks(card.sms)) {
    return {.kernel = Kernel::kOnePassPieces,
            .blocks = rows * pieces,
            .row_pieces = pieces,
            .clears = !shape.workspace_is_clean};
  }
  if (splits && shape.width >= tuning.min_planned_width) {
    const int blocks =
        std::min(max_blocks(card.sms), rows * (lesser(shape.width, int{kMaxRowLength}) / tuning.min_piece_size + 2));
    return {.blocks = blocks,
            .grid = {blocks, tuning.min_split_size, tuning.min_piece_size},
            .clears = !shape.workspace_is_clean};
  }
  const int blocks = card.pairs_rows(rows) ? rows : std::min(rows, card.sms);
  return {.blocks = blocks, .grid = {blocks}};
}

}  // namespace kvsieve::gpu
