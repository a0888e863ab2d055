// Each card's tuning.
#include "cuda/card.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {
namespace {

constexpr Tuning kH100{
    .outputs_per_block = 512,
    .min_grouped_tiles_per_block = 64,
    .max_unhinted_decode_rows = 16,
    .prefix_gain_factor = 2,
    .min_paired_rows_percent = 100,
    .max_four_lane_rows_per_sm = 2,
    .min_split_size = 24 * 1024,
    .min_piece_size = 4096,
    .max_split_rows = 512,
    .min_planned_width = 192 * 1024,
    .min_split_keys = 192,
    .max_split_items_per_sm = 8,
    .max_one_way_rows = 256,
    .max_narrow_batch_queries = 1024,
    .max_half_tile_batch_queries = 256,
    .item_cost_keys = 192,
    .max_sparse_rounds = 4,
    .max_clustered_queries = 64,
    .max_widened_cluster_tiles = 8,
    .max_octet_cluster_queries = 48,
    .min_union_rows = 512,
    .union_cost_percent = 145,
    .min_unpacking_rows = 512,
    .min_unpacked_reads = 12,
    .max_tail_percent = 34,
    .max_warp_queries_per_sm = 16,
    .max_half_warp_queries_per_sm = 64,
};

// From its data sheet, not measured. It has an eighth of the H100's arithmetic for each byte that it reads. So the
// products bind a sparse prefill even with few heads, and a union only adds to them.
constexpr Tuning kH20 = [] {
  Tuning tuning = kH100;
  tuning.min_union_rows = kMaxQueries + 1;
  return tuning;
}();

}  // namespace

// The driver does not tell a card's arithmetic, but among Hopper cards only the H20 has 78 SMs.
const Tuning& tuning_of(const CardFacts& facts) {
  return facts.compute_capability == 90 && facts.num_sms == 78 ? kH20 : kH100;
}

}  // namespace kvsieve::gpu
