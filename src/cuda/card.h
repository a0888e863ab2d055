// What a route knows of the GPU: its facts, the caller's budget of SMs, and its tuning. Needs no CUDA header.
#pragma once

#include <functional>

#include "base/portability.h"
#include "kvsieve/route.h"

namespace kvsieve::gpu {

// The numbers by which routes choose. Any positive values give right results.
struct Tuning {
  // The indexer. A block is launched for each tile to score, and for so many outputs that need no scoring.
  int outputs_per_block;
  // Selecting in a second kernel takes longer than reading this many tiles in each block again from L2.
  int min_grouped_tiles_per_block;
  // So few rows of unknown length lose less by reading their keys apart if they are long, than by a second kernel if
  // not.
  int max_unhinted_decode_rows;
  // Launching both ways takes time even if prefix groups go unused, so the host asks for so many times the gain that
  // the kernel does.
  int prefix_gain_factor;

  // Selection. Two blocks on an SM each take longer than one, and pay above so many rows for 100 SMs.
  int min_paired_rows_percent;
  // A tournament's heats of four lanes rank sooner, and heats of one with less work in all.
  int max_four_lane_rows_per_sm;
  // One block selects from a shorter row in less time than several spend on agreeing,
  int min_split_size;
  // and shorter pieces only make more of them to wait for.
  int min_piece_size;
  // More of the indexer's rows than these are better left whole, with two blocks on each SM.
  int max_split_rows;
  // topk's rows are most often alike, so that looking for long ones only pays from this width on.
  int min_planned_width;

  // Attention. Shorter rows gain less from a split than the merge costs.
  int min_split_keys;
  // The items that splitting may add to a dense batch.
  int max_split_items_per_sm;
  // Up to so many rows, a prefill loses less on the narrow kernel than decode would by two empty launches.
  int max_one_way_rows;
  // So few sparse queries, or twice as many on packed tokens, fill the card only in short pieces, whose partial results
  // the narrow kernel halves,
  int max_narrow_batch_queries;
  // and so few do with fewer pieces if their items have fewer heads.
  int max_half_tile_batch_queries;
  // To start and end a sparse item takes as long as this many keys.
  int item_cost_keys;
  // The most items for each SM that a sparse batch is split into.
  int max_sparse_rounds;
  // With more than 16 heads several clusters read each key. That beats a merge up to so many queries, or twice as many
  // on packed tokens.
  int max_clustered_queries;
  // With 16 heads on packed tokens, the narrow kernel catches up on longer pieces than these.
  int max_widened_cluster_tiles;
  // So few queries get a cluster for each eight.
  int max_octet_cluster_queries;
  // Looking for unions would cost a smaller batch that shares nothing too much. On packed tokens it is twice as many.
  int min_union_rows;
  // The time of a tile of 64 queries, against that of 16.
  int union_cost_percent;
  // For more than 32 heads, packed tokens are unpacked beforehand from so many rows on, if each is read so many times.
  int min_unpacking_rows;
  int min_unpacked_reads;
  // A last round of sparse items that is filled no further than this becomes a launch of its own, in pieces.
  int max_tail_percent;

  // Preparation. More lanes for each query make a warp's path shorter, and fewer take fewer instructions in all.
  int max_warp_queries_per_sm;
  int max_half_warp_queries_per_sm;
};

const Tuning& tuning_of(const CardFacts& facts);

// The largest cluster that every card with clusters allows, and every part of one.
inline constexpr int kPortableClusterBlocks = 8;

// How many clusters of so many blocks of some kernel the card runs at once.
using CountClusters = std::function<int(int blocks)>;

struct Card {
  // `max_sms` is that of Context.
  Card(const CardFacts& card_facts, int max_sms)
      : facts(card_facts),
        tuning(tuning_of(facts)),
        sms(max_sms > 0 ? lesser(max_sms, facts.num_sms) : facts.num_sms) {}

  // Under a budget no SM is meant to get a second block, since that block would start on a free SM.
  [[nodiscard]] bool is_whole() const { return sms == facts.num_sms; }

  // Whether select_kernel runs two blocks on an SM.
  [[nodiscard]] bool pairs_rows(int num_rows) const {
    return is_whole() && num_rows > sms * tuning.min_paired_rows_percent / 100;
  }

  CardFacts facts;
  Tuning tuning;
  int sms;  // that the call may occupy
};

}  // namespace kvsieve::gpu
