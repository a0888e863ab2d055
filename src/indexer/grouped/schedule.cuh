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
  std::uint8_t sizes[kMaxGroupLaunchRows];  // at the first row of each group that needs scoring; 0 elsewhere

  // The pieces of cut groups: a later one of a group that starts in an earlier block, and a first one.
  GroupSpan pieces[2];

  // The whole groups that are left. Their rows count from the launch's first.
  RowRange whole_rows;
  int whole_start;

  bool is_streamed;
  Team::ScanStorage scan;
};

// Needed only while planning.
struct GroupPlanStorage {
  std::uint32_t owners[kMaxGroupLaunchRows];  // twice what names a row's keys, plus 1 if it starts a group anyway
  int lengths[kMaxGroupLaunchRows];           // 0 for a row that needs no scoring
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
    if (Team::thread() == 0) storage_.pieces[0].num_rows = storage_.pieces[1].num_rows = 0, storage_.whole_rows = {};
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
      is_streamed = costs.total > costs_.max_stored_cost;
      if (!costs_.splits_rows)
        is_streamed |= Team::sync_any(facts.max_tiles > costs_.max_stored_tiles(share_of_costs(costs.total)));
      if (!is_streamed) break;
    }
    find_edges(plan, costs, is_streamed);
    return {is_streamed, has_unscored_rows};
  }

  // By the team, between two syncs. Whole groups come first: blocks that share a long request then pass over its keys
  // together.
  __device__ void next(GroupSpan& span) const {
    if (!Team::is_last_warp()) return;
    const RowRange whole = storage_.whole_rows;
    if (const int row = first_group(storage_.sizes, whole.begin, whole.end); row >= 0) return describe_whole(span, row);

    GroupSpan& piece = storage_.pieces[storage_.pieces[0].num_rows == 0];
    static_assert(sizeof(GroupSpan) <= Warp::kThreads * sizeof(int));
    if (Warp::lane() < sizeof(GroupSpan) / sizeof(int))
      reinterpret_cast<int*>(&span)[Warp::lane()] = reinterpret_cast<const int*>(&piece)[Warp::lane()];
    __syncwarp();  // the piece is read
    piece.num_rows = 0;
  }

 private:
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
      const int length = scored_length(row);
      const int tiles = tiles_of(length);
      const int owner = params_.is_flat() ? params_.start(row) : params_.request(row);
      const int first_row = params_.q_indptr.raw_or(true, owner, 0).clamped(row);
      plan.lengths[i] = length;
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
          tiles = greater(tiles, tiles_of(plan.lengths[i + size]));
        } while (!starts_group(i + ++size));
      }
      storage_.sizes[i] = tiles > 0 ? size : 0;
      plan.costs[i] = tiles > 0 ? costs_.of(size, tiles, is_streamed) : 0;
    }
  }

  // The threads that have the groups in which the share begins and ends describe them.
  __device__ void find_edges(const GroupPlanStorage& plan, Team::Scan scan, bool is_streamed) const {
    const int share = share_of_costs(scan.total);
    const int begin = static_cast<int>(blockIdx.x) * share;
    const int end = lesser(begin + share, scan.total);
    if (Team::thread() == 0) storage_.is_streamed = is_streamed;
#pragma unroll 1
    for (int i = own_rows().begin, start = scan.before; i < own_rows().end; start += plan.costs[i++]) {
      const int cost = plan.costs[i];
      if (greater(start, begin) >= lesser(start + cost, end)) continue;
      const bool is_cut = start < begin || start + cost > end;
      if (start <= begin) {
        storage_.whole_rows.begin = i + is_cut;
        storage_.whole_start = is_cut ? start + cost : start;
      }
      if (start + cost >= end) storage_.whole_rows.end = i + !is_cut;
      if (!is_cut) continue;

      GroupSpan& span = storage_.pieces[start >= begin];
      const int size = storage_.sizes[i];
      const int owner = static_cast<int>(plan.owners[i] / 2);
      int max_length = 0;
#pragma unroll
      for (int member = 0; member < kMaxGroupRows; ++member)
        max_length = greater(max_length, span.lengths[member] = member < size ? plan.lengths[i + member] : 0);
      const CostedTiles costed(start, cost, tiles_of(max_length));
      span.row = rows_.begin + i;
      span.num_rows = size;
      span.max_length = max_length;
      span.line = params_.is_flat() ? TableLine{{}, owner} : params_.request_line(owner);
      span.begin_tile = costed.at(begin);
      span.end_tile = costed.at(end);
      span.start = start;
      span.set_pieces(start, cost, share);
    }
  }

  // By a warp.
  __device__ void describe_whole(GroupSpan& span, int index) const {
    const int row = rows_.begin + index;
    const int size = storage_.sizes[index];
    const int start = storage_.whole_start;
    const int length = Warp::lane() < size ? scored_length(row + Warp::lane()) : 0;
    span.line = params_.table_line(row);
    span.row = row;
    span.num_rows = size;
    if (Warp::lane() < kMaxGroupRows) span.lengths[Warp::lane()] = length;

    const int max_length = __reduce_max_sync(Warp::kAll, length);
    span.max_length = max_length;
    span.begin_tile = 0;
    span.end_tile = tiles_of(max_length);
    span.start = start;
    span.first_block = static_cast<int>(blockIdx.x);
    span.num_pieces = 1;
    __syncwarp();  // the old state is read
    storage_.whole_rows.begin = index + 1;
    storage_.whole_start = start + costs_.of(size, tiles_of(max_length), storage_.is_streamed);
  }

  GroupShareStorage& storage_;
  const IndexerParams& params_;
  const LaunchRows& rows_;
  const GroupCosts& costs_;
  const Params& own_;
};

}  // namespace kvsieve::gpu
