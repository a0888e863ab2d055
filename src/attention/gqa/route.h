// From the shapes of grouped-query attention and a card to its launches.
#pragma once

#include <algorithm>
#include <optional>

#include "attention/gqa/by_block/launch.h"
#include "attention/route.h"

namespace kvsieve::gpu {

inline constexpr int kGqaQueries = 16;

// A block's warps take the tiles of keys in turn. FP8 has twice the keys in the same bytes.
constexpr ItemTile gqa_tile(bool is_fp8) { return {kGqaQueries, is_fp8 ? 32 : 16}; }

// On an SM, as many as registers allow.
constexpr int max_gqa_warps(int head_dim) { return head_dim == 128 ? 12 : 8; }

// Of shared memory: a tile of keys and one of values, in padded rows.
constexpr int gqa_warp_bytes(int head_dim, bool is_fp8) {
  return 2 * gqa_tile(is_fp8).keys * ((is_fp8 ? 1 : 2) * head_dim + 16);
}

struct GqaStep : AttentionStep {
  int warps = 0;  // of a block
};

// Memory needs all warps that the card runs at once to be busy. So they are dealt out evenly to the items, and rows are
// split only if there are fewer items than SMs.
inline GqaStep route_gqa(const AttentionShape& shape, int key_heads, int head_dim, const Card& card) {
  constexpr int kUsualWarps = 4;  // fewer take longer to join their results
  constexpr int kLeastPieceTiles = 2;
  constexpr int kMostSmItems = 4;          // that run at once
  constexpr std::size_t kReserved = 1024;  // by the driver for each block, of which the card's limit allows for one
  const std::size_t shared_bytes = card.facts.max_shared_bytes - (kMostSmItems - 1) * kReserved;
  const int sm_warps =
      std::min(max_gqa_warps(head_dim), static_cast<int>(shared_bytes / gqa_warp_bytes(head_dim, shape.is_packed)));
  const int whole_items = shape.num_rows * key_heads * ceil_div(shape.num_heads / key_heads, kGqaQueries);
  const int tiles = std::max(ceil_div(shape.max_length, gqa_tile(shape.is_packed).keys), 1);
  const bool splits = !shape.batch_invariant && shape.max_length > card.tuning.min_split_keys;
  const int most =
      std::min({card.sms / whole_items, max_partials(card.sms) / shape.queries(), ceil_div(tiles, kLeastPieceTiles)});
  const auto as_few_as_are_that_short = [](int work, int parts) { return ceil_div(work, ceil_div(work, parts)); };

  GqaStep step;
  step.pieces = as_few_as_are_that_short(tiles, splits ? std::max(most, 1) : 1);
  step.items = whole_items * step.pieces;
  const int sm_items = card.is_whole() ? ceil_div(step.items, card.sms) : 1;
  const int most_warps = std::max(sm_warps / sm_items, 1);
  const int busy_warps = as_few_as_are_that_short(ceil_div(tiles, step.pieces), most_warps);
  step.warps = shape.batch_invariant || sm_items > kMostSmItems
                   ? kUsualWarps
                   : std::max(busy_warps, std::min(kUsualWarps, most_warps));
  step.blocks = std::min(step.items, card.sms * std::clamp(sm_warps / step.warps, 1, sm_items));
  if (step.pieces > 1) add_merge(step, shape.queries() * step.pieces, card);
  return step;
}

// A prompt's rows pick each block many times between them, however unlike their picks are.
inline std::optional<by_block::Step> route_by_block(const AttentionShape& shape, int key_heads, int head_dim,
                                                    int block_size, Backend backend, const Card& card) {
  constexpr int kMinSlabRows = 256;
  constexpr int kMinRequestRows = 16;  // on average
  constexpr int kMinHeadsPerKey = 4;
  constexpr int kItemQueries = 512;  // more leave the SMs uneven shares
  const int heads_per_key = shape.num_heads / key_heads;
  if (backend != Backend::kHopper || shape.batch_invariant || head_dim != by_block::kDim ||
      block_size != by_block::kKeys || heads_per_key < kMinHeadsPerKey || shape.max_length < block_size ||
      shape.num_rows / kMinRequestRows < shape.requests())
    return std::nullopt;
  const std::size_t row_bytes = shape.max_length / block_size * by_block::Scratch::pick_bytes(key_heads, heads_per_key);
  const int most_rows = std::min(static_cast<int>(by_block::Scratch::room() / row_bytes), by_block::kMaxSlabRows);
  if (std::min(most_rows, shape.num_rows) < kMinSlabRows) return std::nullopt;
  return by_block::Step{.slab_rows = ceil_div(shape.num_rows, ceil_div(shape.num_rows, most_rows)),
                        .blocks = (card.is_whole() ? 2 : 1) * card.sms,
                        .item_queries = kItemQueries,
                        .clears = !shape.workspace_is_clean};
}

}  // namespace kvsieve::gpu
