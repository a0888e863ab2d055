// Takes a group's scores for index_topk. If the launch's scores fit the scratch memory, they are stored for the kernel
// after. Otherwise they are streamed: between chunks a row is its k best so far and their threshold, so memory does not
// grow with its length.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/launch.cuh"
#include "common/team.cuh"
#include "indexer/gpu/group_schedule.cuh"
#include "indexer/gpu/group_scratch.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/gpu/short_rows.cuh"
#include "indexer/params.h"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {

struct GroupTopkParams {
  TopkParams topk;
  GroupScratch scratch;
  int list_capacity = 0;

  [[nodiscard]] int max_unscored_length() const { return topk.scores.data != nullptr ? 0 : topk.k; }
  [[nodiscard]] std::int64_t unscored_width() const { return topk.k; }
};

// The list takes the scorer's spare shared memory.
class GroupTopkSink {
 public:
  using Params = GroupTopkParams;

  struct Storage {
    StreamStorage stream;
    float floors[kMaxGroupRows];
    bool is_streamed;
  };

  __device__ GroupTopkSink(Storage& storage, const IndexerParams& params, const Params& sink)
      : storage_(storage), params_(params), sink_(sink) {}

  __device__ void init() { storage_.stream.select.init(); }

  __device__ bool start(GroupPlan plan) const {
    GroupReport& report = *sink_.scratch.report();
    if (Team::thread() == 0) {
      storage_.is_streamed = plan.is_streamed;
      report.cut_groups[blockIdx.x] = {};
      if (blockIdx.x == 0) report.is_stored = !plan.is_streamed;
    }
    if (blockIdx.x == 0 && Team::thread() < kMaxBlocks) report.split_arrivals[Team::thread()] = 0;
    return plan.has_unscored_rows;
  }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    // Most rows are long, and finding their table line would take a search.
    if (params_.length(row) > rows.max_unscored_length) return;
    write_short_row(params_, sink_.topk, row, rows.max_unscored_length, begin, end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const GroupSpan& span) const {
    if (span.first_block == blockIdx.x) report(span);
    int tile = span.begin_tile;
    do {
      const int stop = storage_.is_streamed ? lesser(tile + kChunkTiles, span.end_tile) : span.end_tile;
      scorer.score(span, tile, stop, target(span, tile));
#pragma unroll 1
      for (int member = 0; member < span.num_rows; ++member) take(span, member, tile, stop);
      tile = stop;
    } while (tile < span.end_tile);
  }

 private:
  // Where position 0 of the group's rows would be, for a chunk that begins with this tile.
  __device__ OutputRows<float> target(const GroupSpan& span, int tile) const {
    if (storage_.is_streamed) return {sink_.scratch.chunk() - tile * kTileKeys, kChunkKeys};
    return {sink_.scratch.scores() + span.start * kTileKeys, tiles_of(span.max_length) * kTileKeys};
  }

  __device__ void report(const GroupSpan& span) const {
    GroupReport& report = *sink_.scratch.report();
    if (!storage_.is_streamed && Team::thread() < span.num_rows) {
      report.score_offsets[(span.row + Team::thread()) % kMaxGroupLaunchRows] =
          static_cast<int>(target(span, 0).row(Team::thread()) - sink_.scratch.scores());
    }
    if (storage_.is_streamed && span.num_pieces > 1 && Team::thread() == 0) {
      report.cut_groups[blockIdx.x] = {span.row, span.num_rows, span.num_pieces};
    }
  }

  // Takes a row's scores for these tiles.
  __device__ void take(const GroupSpan& span, int member, int begin_tile, int end_tile) const {
    const int k = sink_.topk.k;
    const int length = span.lengths[member];
    const int begin = begin_tile * kTileKeys;
    const bool is_first = begin_tile == span.begin_tile;
    if (length == 0 || (length > k && !storage_.is_streamed) || (begin >= length && !is_first)) return;

    const float* scores = target(span, begin_tile).row(member) + begin;
    const int size = greater(lesser(end_tile * kTileKeys, length) - begin, 0);
    if (length <= k) return write_scored_short_row(span, member, scores, begin, size);

    // The chunks of all blocks do not fit L2.
    if (Team::thread() == 0 && member + 1 < span.num_rows && size > 0) {
      ptx::prefetch_to_l2(scores + kChunkKeys, round_up(size, 4) * 4);
    }
    const Candidates kept = sink_.scratch.piece(member, span.first_block, blockIdx.x - span.first_block);
    const Selection best =
        StreamSelect<float>::pick(&storage_.stream, &dynamic_shared<float4>(), sink_.list_capacity, k,
                                  {.scores = scores,
                                   .size = size,
                                   .first_tag = begin,
                                   .earlier = kept,
                                   .num_earlier = is_first ? 0 : sink_.scratch.piece_size(),
                                   .floor = is_first ? -INFINITY : storage_.floors[member]});
    const StreamList list(storage_.stream.select, &dynamic_shared<float4>(), sink_.list_capacity);
    if (span.num_pieces == 1 && begin + size == length) {
      return write_picks(params_, sink_.topk, span.row + member, &span.line, list, best.count);
    }
    list.store_picks(kept, best.count, k);
    if (Team::thread() == 0) storage_.floors[member] = best.floor(k);
  }

  // A row of at most k keys gets all that it sees, whatever their scores. Each piece writes its own, for which it
  // counts the keys before them.
  __device__ void write_scored_short_row(const GroupSpan& span, int member, const float* scores, int begin,
                                         int size) const {
    if (size == 0) return;
    const int row = span.row + member;
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < begin + size; first += Team::kThreads) {
      const int position = first + Team::thread();
      const int slot = position < begin + size ? span.line.slot(params_.cache, position) : -1;
      Team::sync();  // the last scan is read
      const Team::Scan scan = Team::exclusive_sum(storage_.stream.scans[0], slot >= 0);
      if (slot >= 0 && position >= begin) {
        write_pick(params_, sink_.topk, row, count + scan.before, slot, position, scores[position - begin]);
      }
      count += scan.total;
    }
    if (begin + size < span.lengths[member]) return;
#pragma unroll 1
    for (int i = count + Team::thread(); i < sink_.topk.k; i += Team::kThreads) {
      write_pick(params_, sink_.topk, row, i, -1, -1, -INFINITY);
    }
  }

  Storage& storage_;
  const IndexerParams& params_;
  const Params& sink_;
};

}  // namespace kvsieve::gpu
