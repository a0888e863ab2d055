// Splits a batch whose rows share keys evenly over the blocks, on the device.
//
// Neighbouring rows that see the same keys form groups, which read each key once. The groups' estimated costs are laid
// end to end, and block b takes the b-th share: some whole groups, and up to two pieces of groups that it cuts.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "indexer/costs.h"
#include "indexer/decode/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

__device__ inline int share_of_costs(int total) {
  return greater<int>(ceil_div<unsigned>(total, gridDim.x), GroupCosts::kMinShare);
}

// Tiles whose costs lie from `start` on.
class CostedTiles {
 public:
  __device__ CostedTiles(int start, int cost, int tiles) : start_(start), cost_(cost), tiles_(tiles) {
    density_ = __fdividef(static_cast<float>(tiles), static_cast<float>(cost - GroupCosts::kStart));
  }

  // How many come before a cut between shares. Any rounding will do that never falls, since neighbouring blocks round
  // alike.
  __device__ int at(int cut) const {
    const auto part = static_cast<float>(greater(cut - start_ - GroupCosts::kStart, 0));
    return cut - start_ >= cost_ ? tiles_ : lesser(static_cast<int>(part * density_), tiles_);
  }

 private:
  int start_;
  int cost_;
  int tiles_;
  float density_;
};

// The part of a group that is in this block's share.
struct GroupSpan {
  int row;
  int num_rows;                // 0 ends the share
  int lengths[kMaxGroupRows];  // 0 for a row that needs no scoring
  int max_length;
  TableLine line;
  int begin_tile;
  int end_tile;  // a piece may be empty

  int start;  // the costs of the groups before it

  // A cut group's pieces are in neighbouring blocks, in position order.
  int first_block;
  int num_pieces;

  __device__ void set_pieces(int group_start, int cost, unsigned share_cost) {
    const int first = static_cast<int>(group_start / share_cost);
    first_block = first;
    num_pieces = static_cast<int>((group_start + cost - 1) / share_cost) - first + 1;
  }

  // PrefixSpan has other answers: its rows lie anywhere, and it scores a group in several passes.
  __device__ int row_of(int member) const { return row + member; }
  __device__ const TableLine& line_of(int /*member*/) const { return line; }
  __device__ static bool is_first_pass() { return true; }
  __device__ static int first_member() { return 0; }
};

// By a warp: the first of begin .. end at which a group starts, or -1.
__device__ inline int first_group(const std::uint8_t* sizes, int begin, int end) {
  for (; begin < end; begin += Warp::kThreads) {
    const int lane = Warp::first(begin + Warp::lane() < end && sizes[begin + Warp::lane()] > 0);
    if (lane >= 0) return begin + lane;
  }
  return -1;
}

struct GroupPlan {
  bool is_streamed = false;  // the blocks select as they score
  bool has_unscored_rows = false;
  bool is_declined = false;  // the launch does nothing
};

struct GroupShareStorage {
  struct Edge {
    int row;  // counted from the launch's first
    int start;
    int cost;
  };

  std::uint8_t sizes[kMaxGroupLaunchRows];  // at the first row of each group that needs scoring; 0 elsewhere
  Edge first;                               // the groups in which the share begins and ends
  Edge last;
  int share_cost;
  int begin;
  int end;
  int next_row;
  int whole_start;  // of the next whole group
  int step;
  bool is_streamed;
  Team::ScanStorage scan;
};

// Needed only while planning.
struct GroupPlanStorage {
  std::uint32_t owners[kMaxGroupLaunchRows];  // twice what names a row's keys, plus 1 if it starts a group anyway
  int tiles[kMaxGroupLaunchRows];
  int costs[kMaxGroupLaunchRows];
};

class GroupShare {
 public:
  using Span = GroupSpan;
  using Storage = GroupShareStorage;
  using PlanStorage = GroupPlanStorage;
  struct Params {
    bool declines_decode;  // decode_kernel has taken the rows unless some request has several
    const int* is_done;    // if given, whether the launch for prefixes has taken them
  };

  __device__ GroupShare(Storage& storage, const IndexerParams& params, const LaunchRows& rows, const GroupCosts& costs,
                        const Params& own)
      : storage_(storage), params_(params), rows_(rows), costs_(costs), own_(own) {}

  // By the team. As a way out of plan(), this would cost the scorer its uniform registers and a fifth of its speed.
  __device__ bool declines_at_once() const {
    if (own_.is_done != nullptr) return Team::sync_any(*own_.is_done != 0);
    return own_.declines_decode && !has_request_of_several_rows(params_);
  }

  // By the team, which must sync before it goes on.
  __device__ GroupPlan plan(GroupPlanStorage& plan) const {
    const RowFacts facts = describe_rows(plan);
    const bool has_unscored_rows = Team::sync_any(facts.has_unscored);
    bool is_streamed = false;
    Team::Scan costs;
#pragma unroll 1
    while (true) {
      form_groups(plan, is_streamed);
      Team::sync();  // the costs are written
      int own = 0;
      for (int i = own_rows().begin; i < own_rows().end; ++i) own += plan.costs[i];
      costs = Team::exclusive_sum(storage_.scan, own);
      if (!costs_.selects || is_streamed) break;
      is_streamed = Team::sync_any(costs.total > costs_.max_stored_cost ||
                                   facts.max_tiles > costs_.max_stored_tiles(share_of_costs(costs.total)));
      if (!is_streamed) break;
    }
    find_edges(plan, costs, is_streamed);
    return {is_streamed, has_unscored_rows};
  }

  // By the team, between two syncs. Whole groups come first: blocks that share a long request then pass over its keys
  // together.
  __device__ void next(GroupSpan& span) const {
    if (!Team::is_last_warp()) return;
    const GroupShareStorage::Edge first = storage_.first;
    const GroupShareStorage::Edge last = storage_.last;
    const bool has_tail = first.start < storage_.begin;
    const bool cuts_last = last.start + last.cost > storage_.end;
    GroupShareStorage::Edge group{-1, storage_.whole_start, 0};
    int step = storage_.step;
    if (step == kWholeGroups) {
      group.row = first_group(storage_.sizes, greater(storage_.next_row, first.row + has_tail), last.row + !cuts_last);
      if (group.row < 0) step = kTail;
    }
    if (step == kTail) {
      if (has_tail) group = first;
      step = kHead;
    }
    if (step == kHead && group.row < 0) {
      if (cuts_last && last.start >= storage_.begin) group = last;
      step = kDone;
    }
    __syncwarp();  // the old state is read
    storage_.next_row = group.row + 1;
    storage_.step = step;
    if (group.row >= 0) {
      describe(span, group);
    } else {
      span.num_rows = 0;
    }
  }

 private:
  static constexpr int kWholeGroups = 0;
  static constexpr int kTail = 1;  // a later piece of a group that starts in an earlier block
  static constexpr int kHead = 2;  // the first piece of a cut group
  static constexpr int kDone = 3;

  __device__ int num_rows() const { return rows_.end - rows_.begin; }

  __device__ int scored_length(int row) const { return params_.length_above(row, rows_.max_unscored_length); }

  // The run of rows whose costs this thread adds up.
  __device__ RowRange own_rows() const {
    const int each = ceil_div<unsigned>(num_rows(), Team::kThreads);
    return {Team::thread() * each, lesser((Team::thread() + 1) * each, num_rows())};
  }

  // Of the rows that one thread describes.
  struct RowFacts {
    int max_tiles = 0;
    bool has_unscored = false;
  };

  __device__ RowFacts describe_rows(GroupPlanStorage& plan) const {
    RowFacts facts;
#pragma unroll 1
    for (int i = Team::thread(); i < num_rows(); i += Team::kThreads) {
      const int row = rows_.begin + i;
      const int tiles = tiles_of(scored_length(row));
      const int owner = params_.is_flat() ? params_.start(row) : params_.request(row);
      const int first_row = params_.q_indptr.raw_or(true, owner, 0).clamped(row);
      plan.tiles[i] = tiles;
      plan.owners[i] = 2U * owner + (static_cast<unsigned>(row - first_row) % costs_.max_rows == 0);
      facts = {greater(facts.max_tiles, tiles), facts.has_unscored || tiles == 0};
    }
    return facts;
  }

  __device__ void form_groups(GroupPlanStorage& plan, bool is_streamed) const {
    const auto starts_group = [&](int i) {
      return i == 0 || i == num_rows() || plan.owners[i] != (plan.owners[i - 1] & ~1U);
    };
#pragma unroll 1
    for (int i = Team::thread(); i < num_rows(); i += Team::kThreads) {
      int size = 0;
      int tiles = 0;
      if (starts_group(i)) {
        do {
          tiles = greater(tiles, plan.tiles[i + size]);
        } while (!starts_group(i + ++size));
      }
      storage_.sizes[i] = tiles > 0 ? size : 0;
      plan.costs[i] = tiles > 0 ? costs_.of(size, tiles, is_streamed) : 0;
    }
  }

  __device__ void find_edges(const GroupPlanStorage& plan, Team::Scan scan, bool is_streamed) const {
    const int share = share_of_costs(scan.total);
    const int begin = static_cast<int>(blockIdx.x) * share;
    const int end = lesser(begin + share, scan.total);
    if (Team::thread() == 0) {
      storage_.share_cost = share;
      storage_.begin = begin;
      storage_.end = end;
      storage_.is_streamed = is_streamed;
      storage_.next_row = 0;
      storage_.step = begin < end ? kWholeGroups : kDone;
    }
    for (int i = own_rows().begin, start = scan.before; i < own_rows().end; start += plan.costs[i++]) {
      const GroupShareStorage::Edge edge{i, start, plan.costs[i]};
      if (start <= begin && begin < start + edge.cost) {
        storage_.first = edge;
        storage_.whole_start = start < begin ? start + edge.cost : start;
      }
      if (start < end && end <= start + edge.cost) storage_.last = edge;
    }
  }

  __device__ void describe(GroupSpan& span, const GroupShareStorage::Edge& group) const {
    const int row = rows_.begin + group.row;
    const int size = storage_.sizes[group.row];
    const int length = Warp::lane() < size ? scored_length(row + Warp::lane()) : 0;
    span.line = params_.table_line(row);
    span.row = row;
    span.num_rows = size;
    if (Warp::lane() < kMaxGroupRows) span.lengths[Warp::lane()] = length;

    const int max_length = __reduce_max_sync(Warp::kAll, length);
    span.max_length = max_length;
    const int tiles = tiles_of(max_length);
    const int cost = costs_.of(size, tiles, storage_.is_streamed);
    span.start = group.start;
    storage_.whole_start = group.start + cost;

    const CostedTiles costed(group.start, cost, tiles);
    span.begin_tile = costed.at(storage_.begin);
    span.end_tile = costed.at(storage_.end);
    span.set_pieces(group.start, cost, storage_.share_cost);
  }

  GroupShareStorage& storage_;
  const IndexerParams& params_;
  const LaunchRows& rows_;
  const GroupCosts& costs_;
  const Params& own_;
};

}  // namespace kvsieve::gpu
