// From the shapes of grouped-query attention and a card to its launches.
#pragma once

#include <algorithm>

#include "attention/route.h"

namespace kvsieve::gpu {

// A block's four warps take 16 keys each in turn.
inline constexpr ItemTile kGqaTile{16, 64};

// As many as registers allow.
constexpr int gqa_blocks_per_sm(int head_dim) { return head_dim == 128 ? 3 : 2; }

// Rows are split until every block that the card runs at once has an item, since memory needs them all to be busy.
inline AttentionStep route_gqa(const AttentionShape& shape, int key_heads, int head_dim, const Card& card) {
  const int resident = card.sms * (card.is_whole() ? gqa_blocks_per_sm(head_dim) : 1);
  const int whole_items = shape.num_rows * key_heads * ceil_div(shape.num_heads / key_heads, kGqaTile.queries);
  const int tiles = std::max(ceil_div(shape.max_length, kGqaTile.keys), 1);
  const bool splits = !shape.batch_invariant && shape.max_length > card.tuning.min_split_keys;
  const int most = splits ? std::min(resident / whole_items, max_partials(card.sms) / shape.queries()) : 1;

  AttentionStep step;
  step.pieces = ceil_div(tiles, ceil_div(tiles, std::max(most, 1)));  // as few as are that short
  step.items = whole_items * step.pieces;
  step.blocks = std::min(step.items, resident);
  if (step.pieces > 1) add_merge(step, shape.queries() * step.pieces, card);
  return step;
}

}  // namespace kvsieve::gpu
