// Splits a batch of decode rows that share leading pages evenly over the blocks, on the device.
//
// A group is scored in passes: first the shared tiles for all of its rows, then the rest of each row. The passes'
// estimated costs are laid end to end and cut into shares, as GroupShare does with whole groups.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "indexer/grouped/prefix_plan.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// The part of a pass that is in this block's share. `start` is the room that the groups before it take when stored.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
struct PrefixSpan : GroupSpan {
  int rows[kMaxGroupRows];
  TableLine lines[kMaxGroupRows];
  bool is_shared;  // or else the pass is one member's own
  int own_member;

  __device__ int row_of(int member) const { return rows[member]; }
  __device__ const TableLine& line_of(int member) const { return lines[member]; }
  __device__ bool is_first_pass() const { return is_shared; }
  __device__ int first_member() const { return own_member; }
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

class PrefixShare {
 public:
  using Span = PrefixSpan;
  using PlanStorage = PrefixPlanStorage;

  struct Params {
    PrefixOrder order;
    int* is_done;  // gets 0 if the launch is left to the next one, which reads it
  };

  struct TileRange {
    int begin;
    int end;
  };

  struct Storage {
    // By place.
    std::uint16_t rows[kPrefixWindow];  // counted from the launch's first
    std::uint8_t sizes[kPrefixWindow];
    int shared_tiles[kPrefixWindow];

    int share_cost;
    int begin;
    int end;
    bool is_streamed;

    // Where the next group is looked for, and the costs and room of those before it.
    int place;
    int start;
    int room;

    // The current group.
    int size;
    int row_room;
    int next_member;
    TileRange own_tiles[kMaxGroupRows];
  };

  __device__ PrefixShare(Storage& storage, const IndexerParams& params, const LaunchRows& rows, const GroupCosts& costs,
                         const Params& prefixes)
      : storage_(storage), params_(params), rows_(rows), costs_(costs), prefixes_(prefixes) {}

  __device__ static bool declines_at_once() { return false; }

  // By the team, which must sync before it goes on. All blocks decide alike.
  __device__ GroupPlan plan(PlanStorage& plan) const {
    if (Team::thread() == 0) {
      storage_.start = storage_.end = 0;
      storage_.size = storage_.next_member = 0;
    }
    const GroupPlan result = divide(plan);
    if (blockIdx.x == 0 && Team::thread() == 0) *prefixes_.is_done = !result.is_declined;
    return result;
  }

  // By the team, between two syncs. A group's first pass is given even if it is empty, since it starts the rows.
  __device__ void next(Span& span) const {
    if (Warp::uniform_index() == Team::kWarps - 1) describe_next_pass(span);
    Team::sync();  // the span is written
    const bool lines_differ = Team::sync_any(finds_different_page(span));
    if (lines_differ && Team::thread() == 0) score_apart(span);
  }

 private:
  __device__ int pass_cost(int num_rows, int tiles, bool is_streamed) const {
    return tiles > 0 ? costs_.of(num_rows, tiles, is_streamed) : 0;
  }

  __device__ GroupPlan divide(PlanStorage& plan) const {
    const int place = Team::thread();
    const PrefixGrouping grouping(plan, params_, rows_);
    int row = 0;
    if (!grouping.read(prefixes_.order, row)) return {.is_declined = true};
    const PrefixGroup group = grouping.form(costs_.max_rows);
    storage_.rows[place] = row;
    storage_.sizes[place] = group.size;
    storage_.shared_tiles[place] = group.shared_tiles;

    int max_tiles = 0;
    int stored_cost = pass_cost(group.size, group.shared_tiles, false);
    int streamed_cost = pass_cost(group.size, group.shared_tiles, true);
#pragma unroll 1
    for (int member = 0; member < group.size; ++member) {
      const int tiles = tiles_of(plan.lengths[place + member]);
      max_tiles = greater(max_tiles, tiles);
      stored_cost += pass_cost(1, tiles - group.shared_tiles, false);
      streamed_cost += pass_cost(1, tiles - group.shared_tiles, true);
    }

    const int saved_tiles = greater(group.size - 1, 0) * group.shared_tiles;
    const int gain = Team::exclusive_sum(plan.scans[0], prefix_gain(saved_tiles, tiles_of(plan.lengths[place]))).total;
    if (gain <= min_prefix_gain(static_cast<int>(gridDim.x))) return {.is_declined = true};

    const Team::Scan room = Team::exclusive_sum(plan.scans[1], group.size * max_tiles);
    const int stored_total = Team::exclusive_sum(plan.scans[2], stored_cost).total;
    const bool is_streamed = Team::sync_any(room.total > costs_.max_stored_cost ||
                                            max_tiles > costs_.max_stored_tiles(share_of_costs(stored_total)));
    const int cost = is_streamed ? streamed_cost : stored_cost;
    const Team::Scan scan = Team::exclusive_sum(plan.scans[3], cost);

    const int share = share_of_costs(scan.total);
    const int begin = static_cast<int>(blockIdx.x) * share;
    if (scan.before <= begin && begin < scan.before + cost) {
      storage_.share_cost = share;
      storage_.begin = begin;
      storage_.end = lesser(begin + share, scan.total);
      storage_.is_streamed = is_streamed;
      storage_.place = place;
      storage_.start = scan.before;
      storage_.room = room.before;
    }
    return {is_streamed, Team::sync_any(place < rows_.end - rows_.begin && plan.lengths[place] == 0)};
  }

  // By one warp.
  __device__ void describe_next_pass(Span& span) const {
    const int lane = Warp::lane();
    const int member = Warp::first(lane >= storage_.next_member && lane < storage_.size &&
                                   storage_.own_tiles[lane].begin < storage_.own_tiles[lane].end);
    __syncwarp();  // the old state is read
    if (member < 0) {
      describe_next_group(span);
    } else if (lane == 0) {
      describe_own_pass(span, member);
    }
  }

  // Each of the first lanes takes a member.
  __device__ void describe_next_group(Span& group) const {
    const int start = storage_.start;
    if (start >= storage_.end) {
      group.num_rows = 0;
      return;
    }
    const int place = first_group(storage_.sizes, storage_.place, kPrefixWindow);
    const int room = storage_.room;
    const int size = storage_.sizes[place];
    const int shared_tiles = storage_.shared_tiles[place];
    const int member = Warp::lane();
    const int row = rows_.begin + storage_.rows[place + lesser(member, size - 1)];
    const int length = member < size ? params_.length_above(row, rows_.max_unscored_length) : 0;
    const TableLine line = params_.table_line(row);
    const int max_length = __reduce_max_sync(Warp::kAll, length);

    const int shared_cost = pass_cost(size, shared_tiles, storage_.is_streamed);
    const int own_tiles = tiles_of(length) - shared_tiles;
    const int own_cost = pass_cost(1, own_tiles, storage_.is_streamed);
    const int own_end = start + shared_cost + Warp::inclusive_sum(own_cost);
    const int end = Warp::from_lane(own_end, Warp::kThreads - 1);
    __syncwarp();  // the old state is read

    if (member < size) {
      const CostedTiles own(own_end - own_cost, own_cost, own_tiles);
      group.rows[member] = row;
      group.lines[member] = line;
      storage_.own_tiles[member] = {shared_tiles + own.at(storage_.begin), shared_tiles + own.at(storage_.end)};
    }
    if (member < kMaxGroupRows) group.lengths[member] = length;
    if (member != 0) return;
    const CostedTiles shared(start, shared_cost, shared_tiles);
    group.row = row;
    group.num_rows = size;
    group.max_length = max_length;
    group.line = line;
    group.begin_tile = shared.at(storage_.begin);
    group.end_tile = shared.at(storage_.end);
    group.start = room;
    group.is_shared = true;
    group.own_member = 0;
    group.set_pieces(start, end - start, storage_.share_cost);
    storage_.size = size;
    storage_.row_room = tiles_of(max_length);
    storage_.next_member = 0;
    storage_.place = place + size;
    storage_.start = end;
    storage_.room = room + size * tiles_of(max_length);
  }

  // Whether this thread finds a page of the first pass that some row does not have in common with the first row.
  __device__ bool finds_different_page(const Span& group) const {
    if (group.num_rows < 2 || group.begin_tile == group.end_tile) return false;
    const PagedCache& cache = params_.cache;
    const int last_page = cache.page_of(group.end_tile * kTileKeys - 1);
    bool differs = false;
#pragma unroll 1
    for (int page = cache.page_of(group.begin_tile * kTileKeys) + Team::thread(); page <= last_page;
         page += Team::kThreads) {
      const int position = page << cache.page_shift;
      RawIndex pages[kMaxGroupRows];
#pragma unroll
      for (int i = 0; i < kMaxGroupRows; ++i)
        pages[i] = group.lines[lesser(i, group.num_rows - 1)].page(cache, position);
#pragma unroll
      for (int i = 1; i < kMaxGroupRows; ++i) {
        differs |= slot_on(pages[i], cache, position) != slot_on(pages[0], cache, position);
      }
    }
    return differs;
  }

  // Moves the tiles of the first pass to each row's own.
  __device__ void score_apart(Span& group) const {
#pragma unroll 1
    for (int member = 0; member < group.num_rows; ++member) {
      TileRange& own = storage_.own_tiles[member];
      own = {group.begin_tile, own.begin < own.end ? own.end : group.end_tile};
    }
    group.end_tile = group.begin_tile;
  }

  // `span` holds an earlier pass of the same group, which has overwritten no later member.
  __device__ void describe_own_pass(Span& span, int member) const {
    span.num_rows = 1;
    span.row = span.rows[0] = span.rows[member];
    span.line = span.lines[0] = span.lines[member];
    span.max_length = span.lengths[0] = span.lengths[member];
    span.begin_tile = storage_.own_tiles[member].begin;
    span.end_tile = storage_.own_tiles[member].end;
    span.start = storage_.room - (storage_.size - member) * storage_.row_room;
    span.is_shared = false;
    span.own_member = member;
    storage_.next_member = member + 1;
  }

  Storage& storage_;
  const IndexerParams& params_;
  const LaunchRows& rows_;
  const GroupCosts& costs_;
  const Params& prefixes_;
};

}  // namespace kvsieve::gpu
