// From the shapes of grouped-query attention and a card to its launches.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "attention/gqa/by_block/launch.h"
#include "attention/route.h"

namespace kvsieve::gpu {

// A block's warps take the tiles of keys in turn.
inline constexpr ItemTile kGqaTile{16, 16};

// On an SM, as many as registers allow.
constexpr int max_gqa_warps(int head_dim) { return head_dim == 128 ? 12 : 8; }

// A stage of a warp's ring has a tile of keys and one of values, in padded rows.
constexpr int gqa_stage_bytes(int key_bytes) { return 2 * kGqaTile.keys * (key_bytes + 16); }
constexpr int max_gqa_stages(int key_bytes) { return key_bytes == 128 ? 4 : (key_bytes == 256 ? 3 : 2); }

struct GqaStep : AttentionStep {
  int warps = 0;  // of a block
  int stages = 0;
  int warp_bytes = 0;  // of shared memory
};

inline int knob(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '0' ? std::atoi(value) : otherwise;
}

// Memory needs all warps that the card runs at once to be busy. So they are dealt out evenly to the items, and rows are
// split only if there are fewer items than SMs.
inline GqaStep route_gqa(const AttentionShape& shape, int key_heads, int head_dim, const Card& card) {
  constexpr int kUsualWarps = 4;
  constexpr int kBlockBytes = 1024;  // that the driver adds to each block but one
  const int shared_bytes = static_cast<int>(card.facts.max_shared_bytes) - 3 * kBlockBytes;
  const int least_bytes = gqa_stage_bytes(2 * head_dim);  // which also hold a warp's result
  const int sm_warps = std::min(knob("G_SM", max_gqa_warps(head_dim)), shared_bytes / least_bytes);
  const int whole_items = shape.num_rows * key_heads * ceil_div(shape.num_heads / key_heads, kGqaTile.queries);
  const int tiles = std::max(ceil_div(shape.max_length, kGqaTile.keys), 1);
  const bool splits = !shape.batch_invariant && shape.max_length > card.tuning.min_split_keys;
  const int most = splits ? std::min(knob("G_SPLIT", 1) * card.sms / whole_items, max_partials(card.sms) / shape.queries()) : 1;

  GqaStep step;
  step.pieces = std::min(ceil_div(tiles, ceil_div(tiles, std::max(most, 1))), ceil_div(tiles, knob("G_LEAST", kUsualWarps)));
  step.items = whole_items * step.pieces;
  const int sm_items = card.is_whole() ? ceil_div(step.items, card.sms) : 1;
  step.warps = sm_items <= 4 ? sm_warps / sm_items : kUsualWarps;
  step.warps = knob("G_WARPS", std::clamp(step.warps, 1, ceil_div(tiles, step.pieces)));
  if (shape.batch_invariant) step.warps = kUsualWarps;
  const int sm_blocks = std::min(sm_items, std::max(sm_warps / step.warps, 1));
  step.blocks = std::min(step.items, card.sms * sm_blocks);

  const int key_bytes = shape.is_packed ? head_dim : 2 * head_dim;
  step.stages = std::min({max_gqa_stages(key_bytes), shared_bytes / (sm_blocks * step.warps * gqa_stage_bytes(key_bytes)),
                          ceil_div(tiles, step.pieces * step.warps), knob("G_STAGES", 9)});
  step.warp_bytes = std::max(step.stages * gqa_stage_bytes(key_bytes), least_bytes);
  if (step.pieces > 1) add_merge(step, shape.queries() * step.pieces, card);
  return step;
}

// A prompt's rows pick each block many times between them, however unlike their picks are.
inline std::optional<by_block::Step> route_by_block(const AttentionShape& shape, int key_heads, int head_dim, int block_size,
                                                    Backend backend, const Card& card) {
  constexpr int kMinSlabRows = 256;
  constexpr int kMinRequestRows = 16;  // on average
  constexpr int kMinHeadsPerKey = 4;
  const int heads_per_key = shape.num_heads / key_heads;
  if (knob("G_OLD", 0) || backend != Backend::kHopper || shape.batch_invariant || head_dim != by_block::kDim || block_size != by_block::kKeys ||
      heads_per_key < kMinHeadsPerKey || shape.max_length == 0 || shape.num_rows / kMinRequestRows < shape.requests())
    return std::nullopt;
  const std::size_t row_bytes = shape.max_length / block_size * by_block::Scratch::pick_bytes(key_heads, heads_per_key);
  const int most_rows = std::min(static_cast<int>(by_block::Scratch::room() / row_bytes), knob("G_ROWS", 1 << 30));
  if (std::min(most_rows, shape.num_rows) < kMinSlabRows) return std::nullopt;
  const int blocks = (card.is_whole() ? 2 : 1) * card.sms;
  return by_block::Step{.slab_rows = ceil_div(shape.num_rows, ceil_div(shape.num_rows, most_rows)),
                        .blocks = blocks,
                        .merge_blocks = blocks,
                        .item_queries = knob("G_ITEM", 512),
                        .clears = !shape.workspace_is_clean};
}

}  // namespace kvsieve::gpu
