// Hopper's kernel is chosen by how many queries share their keys. The two round differently, so for a row that must not
// depend on its batch the choice does not either.
#include "attention/route.h"

#include <algorithm>

namespace kvsieve::gpu {
namespace {

using enum AttentionKernel;

constexpr int kFewQueries = tile_of(kNarrow16).queries;
constexpr int kMostNarrowQueries = tile_of(kNarrow32).queries;

AttentionStep dense_step(AttentionKernel kernel, const AttentionShape& shape, const Card& card, QueryRange takes = {}) {
  const ItemTile tile = tile_of(kernel);
  const bool may_split =
      !shape.batch_invariant && shape.max_length > card.tuning.min_split_keys && shape.requests() <= kMaxSplitRequests;
  const std::int64_t max_pieces = may_split ? ceil_div(shape.max_length, tile.keys) : 1;
  const std::int64_t whole_items = shape.num_requests
                                       ? shape.queries() / tile.queries + std::min(shape.requests() + 2, shape.num_rows)
                                       : shape.num_rows * ceil_div(shape.num_heads, tile.queries);
  const int more_items = card.tuning.max_split_items_per_sm * card.sms;

  AttentionStep step{.kernel = kernel, .takes = takes};
  step.items = static_cast<int>(std::min(whole_items * max_pieces, whole_items + more_items));
  step.blocks = std::min(step.items, card.sms);
  step.partials = static_cast<int>(std::min<std::int64_t>(max_pieces * shape.queries(), max_partials(card.sms)));
  step.merge_blocks = may_split ? std::min(step.partials, card.sms) : 0;
  step.clears = step.items > step.blocks && !shape.workspace_is_clean;
  return step;
}

AttentionKernel sparse_kernel(const AttentionShape& shape, Backend backend, const Tuning& tuning) {
  if (backend == Backend::kPortable) return kPortable;
  // The wide kernel rounds packed values.
  const bool prefers_narrow =
      shape.batch_invariant ? shape.is_packed : shape.queries() <= tuning.max_narrow_batch_queries;
  // It also has no code for long lists, which would slow all others by a twentieth.
  if (shape.num_heads > kMostNarrowQueries && !prefers_narrow && shape.max_length <= kSpanKeys) return kWide;
  const bool is_small = !shape.batch_invariant && shape.queries() <= tuning.max_half_tile_batch_queries;
  return shape.num_heads <= kFewQueries || is_small ? kNarrow16 : kNarrow32;
}

// The pieces of each row that finish soonest.
int sparse_pieces(const AttentionShape& shape, int tile_keys, int whole_items, const Card& card) {
  if (shape.batch_invariant || shape.max_length <= card.tuning.min_split_keys) return 1;
  const int item_keys = card.tuning.item_cost_keys;
  const int tiles = ceil_div(shape.max_length, tile_keys);
  const int most = std::min(tiles, max_partials(card.sms) / shape.queries());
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

}  // namespace

DenseRoute route_dense(const AttentionShape& shape, Backend backend, const Card& card) {
  if (backend == Backend::kPortable) return {dense_step(kPortable, shape, card)};
  if (shape.batch_invariant || shape.queries() > kMostNarrowQueries * shape.requests())
    return {dense_step(kWide, shape, card)};
  const AttentionKernel narrow = shape.queries() <= kFewQueries * shape.requests() ? kNarrow16 : kNarrow32;
  if (!shape.num_requests || shape.num_rows <= card.tuning.max_one_way_rows) return {dense_step(narrow, shape, card)};
  // q_indptr may be a prefill's, padded with empty requests.
  return {dense_step(narrow, shape, card, {.above = -1, .most = kMostNarrowQueries}),
          dense_step(kWide, shape, card, {.above = kMostNarrowQueries, .most = kMaxQueries})};
}

AttentionStep route_sparse(const AttentionShape& shape, Backend backend, const Card& card) {
  AttentionStep step{.kernel = sparse_kernel(shape, backend, card.tuning)};
  const ItemTile tile = tile_of(step.kernel);
  const int whole_items = shape.num_rows * ceil_div(shape.num_heads, tile.queries);
  step.pieces = sparse_pieces(shape, tile.keys, whole_items, card);
  step.items = whole_items * step.pieces;
  step.blocks = std::min(step.items, card.sms);
  if (step.pieces == 1) return step;
  step.partials = shape.queries() * step.pieces;
  const bool has_many = card.is_whole() && step.partials > card.sms * kMergeWarps;
  step.merge_blocks = std::min(step.partials, (has_many ? 2 : 1) * card.sms);
  return step;
}

}  // namespace kvsieve::gpu
