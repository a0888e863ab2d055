#include "topk/route.h"

#include <algorithm>
#include <bit>

#include "cuda/workspace.h"
#include "select/sizes.h"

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

// The blocks for each row, or 0 unless every row can have a cluster at once.
int cluster_blocks(const TopkShape& shape, const Card& card, const CountClusters& count_clusters) {
  if (shape.width < card.tuning.min_cluster_width || shape.writes_page_table) return 0;
  const std::int64_t size = std::int64_t{shape.width} + kMostPlaceholders;
  const auto fewest = std::max<std::int64_t>(ceil_div<std::int64_t>(size, kClusterPartSize), 2);
  for (int blocks = std::min(kMaxClusterBlocks, card.sms / shape.num_rows); blocks >= fewest; --blocks) {
    if (count_clusters(blocks) >= shape.num_rows) return blocks;
  }
  return 0;
}

}  // namespace

bool may_split(int num_rows, int width, int num_sms) {
  return width >= kMinSplitSize && max_row_parts(num_rows, max_blocks(num_sms)) > 1;
}

TopkRoute route_topk(const TopkShape& shape, const Card& card, const CountClusters& count_clusters) {
  const int rows = shape.num_rows;
  if (shape.k <= kMaxTournamentK && shape.width <= kMaxTournamentThreads * kTournamentScores)
    return tournament(shape, card);
  if (shape.width <= kMaxOnePassWidth && !shape.fills) {
    return {.kernel = Kernel::kOnePass, .blocks = rows, .fits_in_pairs = rows <= 2 * card.facts.num_sms};
  }
  if (const int blocks = cluster_blocks(shape, card, count_clusters); blocks > 0) {
    return {.kernel = Kernel::kCluster, .blocks = rows * blocks, .cluster_blocks = blocks};
  }
  if (may_split(rows, shape.width, card.sms))
    return {.blocks = card.sms, .splits = true, .clears = !shape.workspace_is_clean};
  return {.blocks = card.pairs_rows(rows) ? rows : std::min(rows, card.sms)};
}

}  // namespace kvsieve::gpu
