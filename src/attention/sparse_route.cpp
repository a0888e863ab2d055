// Sparse attention's route: its slabs, their kernels and pieces, and a second way for large ones.
#include <algorithm>
#include <array>
#include <bit>

#include "attention/gpu/scratch.h"
#include "attention/route.h"

namespace kvsieve::gpu {
namespace {

using enum AttentionKernel;

// Some of the tuning is for 16-bit keys. Packed tokens have half the bytes, and twice as many of them weigh the same.
int for_format(int number, const AttentionShape& shape) { return shape.is_packed ? 2 * number : number; }

AttentionKernel sparse_kernel(const AttentionShape& shape, Backend backend, const Tuning& tuning) {
  if (backend == Backend::kPortable) return kPortable;
  const bool prefers_narrow =
      !shape.batch_invariant && shape.queries() <= for_format(tuning.max_narrow_batch_queries, shape);
  if (shape.num_heads > kMostNarrowQueries && !prefers_narrow) return many_queries_kernel(shape);
  const bool is_small = !shape.batch_invariant && shape.queries() <= tuning.max_half_tile_batch_queries;
  return shape.num_heads <= kFewQueries || is_small ? kNarrow16 : kNarrow32;
}

// The pieces of each row that finish soonest.
int sparse_pieces(const AttentionShape& shape, int tile_keys, int whole_items, int partials, const Card& card) {
  if (shape.batch_invariant || shape.max_length <= card.tuning.min_split_keys) return 1;
  const int item_keys = card.tuning.item_cost_keys;
  const int tiles = ceil_div(shape.max_length, tile_keys);
  const int most = std::min(tiles, partials / shape.queries());
  const auto time = [&](int pieces) {
    const std::int64_t each = ceil_div(tiles, pieces) * tile_keys + item_keys;
    return ceil_div(whole_items * pieces, card.sms) * each + (pieces > 1 ? item_keys : 0);
  };
  int best = 1;
  for (int rounds = 1; rounds <= card.tuning.max_sparse_rounds; ++rounds) {
    const int fitting = std::max(std::min(rounds * card.sms / whole_items, most), 1);
    const int pieces = ceil_div(tiles, ceil_div(tiles, fitting));  // as few as are that short
    if (time(pieces) < time(best)) best = pieces;
  }
  return best;
}

AttentionStep sparse_step(AttentionKernel kernel, const AttentionShape& shape, int whole_items, int most_partials,
                          const Card& card) {
  AttentionStep step{.kernel = kernel};
  step.pieces = sparse_pieces(shape, tile_of(kernel).keys, whole_items, most_partials, card);
  step.items = whole_items * step.pieces;
  step.blocks = std::min(step.items, card.sms);
  return step;
}

int partials_of(const AttentionStep& step, const AttentionShape& shape) {
  return step.pieces > 1 ? shape.queries() * step.pieces : 0;
}

// A batch whose rows are split, and whose clusters all run at once.
std::optional<AttentionStep> clustered_step(const AttentionShape& shape, const Card& card,
                                            const CountClusters& count_clusters) {
  const bool is_tiny = shape.queries() <= card.tuning.max_octet_cluster_queries;
  AttentionStep step{.kernel = is_tiny || shape.num_heads <= tile_of(kClustered8).queries ? kClustered8 : kClustered16};
  const ItemTile tile = tile_of(step.kernel);
  const int clusters = shape.num_rows * ceil_div(shape.num_heads, tile.queries);
  const bool rereads_keys = shape.num_heads > tile_of(kClustered16).queries;
  if (shape.batch_invariant || shape.max_length > kSpanKeys ||
      (rereads_keys && shape.queries() > for_format(card.tuning.max_clustered_queries, shape)))
    return std::nullopt;
  const int tiles = ceil_div(shape.max_length, tile.keys);
  const int largest = card.is_whole() ? kMaxClusteredBlocks : kPortableClusterBlocks;
  for (int blocks = std::min({largest, tiles, card.sms / clusters}); blocks > 1; --blocks) {
    step.pieces = ceil_div(tiles, ceil_div(tiles, blocks));  // as few as are that short
    if (shape.is_packed && step.kernel == kClustered16 && tiles > step.pieces * card.tuning.max_widened_cluster_tiles)
      break;
    step.items = step.blocks = clusters * step.pieces;
    if (count_clusters(step.pieces) >= clusters) return step;
  }
  return std::nullopt;
}

int union_warps_per_row(const AttentionShape& shape) {
  return ceil_div(shape.max_length - shape.extra_length, kUnionWarpSlots) +
         ceil_div(shape.extra_length, kUnionWarpSlots);
}

// Below 2, rows do not share.
int group_rows(const AttentionShape& shape, Backend backend, const Card& card) {
  if (backend == Backend::kPortable || shape.batch_invariant ||
      shape.num_rows < for_format(card.tuning.min_union_rows, shape) || shape.max_length <= card.tuning.min_split_keys)
    return 0;
  return std::min(kUnionQueries / round_up(shape.num_heads, 8), kMaxUnionWarps / union_warps_per_row(shape));
}

// Each cache may end in a part of a run.
bool may_unpack(const AttentionShape& shape, const Card& card) {
  return !shape.batch_invariant && shape.num_rows >= card.tuning.min_unpacking_rows &&
         shape.max_length > card.tuning.min_split_keys &&
         shape.num_slots / UnpackedTokens::kRunSlots + 2 <= UnpackedTokens::kMaxRuns;
}

// Of the workspace of a call with unions, the partial results get a third.
int partials_beside_unions(const Card& card) { return max_partials(card.sms) / 3; }

int slab_rows(const AttentionShape& shape, Backend backend, const Card& card) {
  const int each = group_rows(shape, backend, card);
  if (each < 2) {
    if (shape.batch_invariant || shape.num_heads <= kMostNarrowQueries) return shape.num_rows;
    const int row_items = ceil_div(shape.num_heads, tile_of(sparse_kernel(shape, backend, card.tuning)).queries);
    const int rounds = shape.num_rows * row_items / card.sms;
    const bool has_tail = shape.num_rows * row_items % card.sms * 100 <= card.sms * card.tuning.max_tail_percent;
    return has_tail && rounds >= card.tuning.max_sparse_rounds ? rounds * card.sms / row_items : shape.num_rows;
  }
  // What is left over holds the votes, and aligns the parts.
  const std::size_t room =
      sizeof(float) * kMaxLatentValues * (max_partials(card.sms) - partials_beside_unions(card) - 1);
  const auto most_groups = static_cast<int>(room / (each * Unions::row_bytes(shape.max_length)));
  const int groups = ceil_div(shape.num_rows, each);
  if (groups <= most_groups) return shape.num_rows;
  // Slabs are about equal, and whole rounds of the SMs.
  const int most_rounds = most_groups / card.sms;
  const int rounds = ceil_div(groups, card.sms);
  return ceil_div(rounds, ceil_div(rounds, most_rounds)) * card.sms * each;
}

UnionStep union_step(const AttentionShape& shape, int each, const Card& card) {
  UnionStep step{.group_rows = each, .groups = ceil_div(shape.num_rows, each)};
  step.sampled_groups = std::min({step.groups, kMaxVotes, card.sms});
  step.warps = each * union_warps_per_row(shape);
  step.blocks = std::min(step.groups, card.sms * (card.is_whole() ? kMaxUnionWarps / step.warps : 1));
  step.table_slots = static_cast<int>(std::bit_ceil(2U * each * shape.max_length));
  step.cost_percent = card.tuning.union_cost_percent;
  AttentionShape typical = shape;
  typical.max_length *= 2;
  step.attention = sparse_step(many_queries_kernel(shape), typical, step.groups, partials_beside_unions(card), card);
  return step;
}

UnpackingStep unpacking_step(const AttentionShape& shape, int items, const Card& card) {
  const std::int64_t reads = std::int64_t{items} * shape.max_length;
  const std::int64_t most_runs = reads / UnpackedTokens::kRunSlots / card.tuning.min_unpacked_reads;
  return {.blocks = (card.is_whole() ? 2 : 1) * card.sms,
          .most_runs = static_cast<int>(std::min<std::int64_t>(most_runs, UnpackedTokens::kMaxUnpackedRuns)),
          .attention = sparse_step(kWide, shape, items, 0, card)};
}

// What the sliced kernel takes for a tile, for an item besides, and to join pieces. In 10 ns, on an H200.
struct SlicedCosts {
  AttentionKernel kernel;
  int tile;
  int item;
  int join;
};
constexpr std::array<SlicedCosts, 3> kSlicedCosts{
    {{kSliced8, 62, 150, 50}, {kSliced16, 66, 160, 120}, {kSliced32, 103, 250, 0}}};

// The tile of heads and the pieces that finish soonest, or with batch_invariant the widest tile that the heads need. A
// split row's clusters must all run at once.
AttentionStep sliced_step(const AttentionShape& shape, const Card& card, const CountClusters& count_clusters) {
  AttentionStep best;
  std::int64_t best_time = INT64_MAX;
  for (const SlicedCosts& costs : kSlicedCosts) {
    const ItemTile tile = tile_of(costs.kernel);
    const int clusters = shape.num_rows * ceil_div(shape.num_heads, tile.queries);
    const int tiles = std::max(
        ceil_div(shape.max_length - shape.extra_length, tile.keys) + ceil_div(shape.extra_length, tile.keys), 1);
    const int largest = card.is_whole() ? kMaxClusteredBlocks : kPortableClusterBlocks;
    const bool splits = !shape.batch_invariant && tile.queries <= kMostJoinedHeads;
    int pieces = splits ? std::clamp(card.sms / clusters, 1, std::min(largest, tiles)) : 1;
    while (pieces > 1 && count_clusters(pieces) < clusters) --pieces;
    const int each = ceil_div(tiles, pieces);
    pieces = ceil_div(tiles, each);  // as few as are that short
    const std::int64_t time = ceil_div(clusters * pieces, card.sms) * (std::int64_t{each} * costs.tile + costs.item) +
                              (pieces > 1 ? costs.join : 0);
    if (shape.batch_invariant || time < best_time) {
      best = {.kernel = costs.kernel,
              .blocks = std::min(clusters * pieces, card.sms),
              .items = clusters * pieces,
              .pieces = pieces};
      best_time = time;
    }
    if (tile.queries >= shape.num_heads) break;
  }
  return best;
}

// A last round that leaves most SMs idle becomes a slab of its own, in pieces.
SparseRoute route_sliced(AttentionShape shape, const Card& card, const CountClusters& count_clusters) {
  const AttentionStep whole = sliced_step(shape, card, count_clusters);
  const int row_items = greater(whole.items / shape.num_rows, 1);
  const int tail = whole.items % card.sms;
  if (!shape.batch_invariant && shape.max_length > card.tuning.min_split_keys && whole.items - tail >= row_items &&
      tail * 100 <= card.sms * card.tuning.max_tail_percent)
    shape.num_rows = (whole.items - tail) / row_items;
  SparseRoute route{.rows = shape.num_rows, .by_row = sliced_step(shape, card, count_clusters)};
  if (shape.num_heads > kMostNarrowQueries && route.by_row.pieces == 1 && may_unpack(shape, card))
    route.by_unpacking =
        unpacking_step(shape, shape.num_rows * ceil_div(shape.num_heads, tile_of(kWide).queries), card);
  return route;
}

}  // namespace

SparseRoute route_sparse(AttentionShape shape, Backend backend, const Card& card, const CountClusters& count_clusters) {
  if (shape.is_widened && backend == Backend::kHopper) return route_sliced(shape, card, count_clusters);
  shape.num_rows = slab_rows(shape, backend, card);
  SparseRoute route{.rows = shape.num_rows};
  const AttentionKernel kernel = sparse_kernel(shape, backend, card.tuning);
  const int items = shape.num_rows * ceil_div(shape.num_heads, tile_of(kernel).queries);
  const auto clustered = backend == Backend::kPortable ? std::nullopt : clustered_step(shape, card, count_clusters);
  if (clustered) {
    route.by_row = *clustered;
  } else if (const int each = group_rows(shape, backend, card); each >= 2) {
    route.by_row = sparse_step(kernel, shape, items, partials_beside_unions(card), card);
    const UnionStep& step = route.by_union.emplace(union_step(shape, each, card));
    add_merge(route.by_row, std::max(partials_of(route.by_row, shape), partials_of(step.attention, shape)), card);
  } else if (kernel == kNarrow64 && may_unpack(shape, card)) {
    route.by_row = sparse_step(kernel, shape, items, 0, card);
    route.by_unpacking = unpacking_step(shape, items, card);
  } else {
    route.by_row = sparse_step(kernel, shape, items, max_partials(card.sms), card);
    add_merge(route.by_row, partials_of(route.by_row, shape), card);
  }
  return route;
}

}  // namespace kvsieve::gpu
