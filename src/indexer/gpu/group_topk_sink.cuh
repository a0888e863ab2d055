// Turns a group's scores into picks, a chunk at a time. Between chunks a row is its k best so far and their threshold,
// so memory does not grow with its length.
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
    float bounds[kMaxGroupRows];
  };

  __device__ GroupTopkSink(Storage& storage, const IndexerParams& params, const Params& sink)
      : storage_(storage), params_(params), sink_(sink) {}

  __device__ void init() { storage_.stream.select.init(); }

  __device__ void start() const {
    if (Team::thread() == 0) sink_.scratch.cut_group(blockIdx.x) = {};
  }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    // Most rows are long, and finding their table line would take a search.
    if (params_.length(row) > rows.max_unscored_length) return;
    write_short_row(params_, sink_.topk, row, rows.max_unscored_length, begin, end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const GroupSpan& span) const {
    if (Team::thread() == 0 && span.num_pieces > 1 && span.first_block == blockIdx.x) {
      sink_.scratch.cut_group(blockIdx.x) = {span.row, span.num_rows, span.num_pieces, piece_size(span)};
    }
    int tile = span.begin_tile;
    do {
      const int stop = lesser(tile + kChunkTiles, span.end_tile);
      scorer.score(span, tile, stop, {sink_.scratch.chunk() - tile * kTileKeys, kChunkKeys});
#pragma unroll 1
      for (int member = 0; member < span.num_rows; ++member) take(span, member, tile * kTileKeys, stop * kTileKeys);
      tile = stop;
    } while (tile < span.end_tile);
  }

 private:
  __device__ int piece_size(const GroupSpan& span) const {
    return lesser(round_up(sink_.topk.k, 4), span.max_piece_tiles * kTileKeys);
  }

  // Where a row's candidates stay between chunks, and where a piece ends up.
  __device__ Candidates kept(const GroupSpan& span, int member) const {
    const int piece = static_cast<int>(blockIdx.x) - span.first_block;
    if (piece == 0) return sink_.scratch.first_piece(member, span.first_block);
    return sink_.scratch.later_pieces(member, span.first_block).from((piece - 1) * piece_size(span));
  }

  // Takes a row's scores for the positions begin .. end.
  __device__ void take(const GroupSpan& span, int member, int begin, int end) const {
    const int k = sink_.topk.k;
    const int length = span.lengths[member];
    const bool is_first = begin == span.begin_tile * kTileKeys;
    if (length == 0 || (begin >= length && !is_first)) return;

    const float* scores = sink_.scratch.chunk() + member * kChunkKeys;
    const int size = greater(lesser(end, length) - begin, 0);
    if (length <= k) return write_scored_short_row(span, member, scores, begin, size);
    const bool is_cut = span.num_pieces > 1;
    if (is_cut && is_first && size <= piece_size(span)) return keep_all(span, member, scores, begin, size);

    const StreamSelect::List list(storage_.stream.select, &dynamic_shared<float4>(), sink_.list_capacity);
    const Selection best = StreamSelect::pick(&storage_.stream, &dynamic_shared<float4>(), sink_.list_capacity, k,
                                              {.scores = scores,
                                               .tags = nullptr,
                                               .first_tag = begin,
                                               .size = size,
                                               .earlier = kept(span, member),
                                               .num_earlier = is_first ? 0 : round_up(k, 4),
                                               .bound = is_first ? kNoBound : storage_.bounds[member]});
    if (!is_cut && end >= length)
      return write_picks(params_, sink_.topk, span.row + member, &span.line, list, best.count);
    list.store_picks(kept(span, member), best.count, k);
    if (Team::thread() == 0) storage_.bounds[member] = bound_after(best, k);
  }

  // A small piece goes to the merge as it is.
  __device__ void keep_all(const GroupSpan& span, int member, const float* scores, int begin, int size) const {
    const Candidates target = kept(span, member);
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < piece_size(span); i += 4 * Team::kThreads) {
      const float4 four = i < size ? *reinterpret_cast<const float4*>(scores + i) : float4{};
      target.set_four(i, pickable(four, size - i), {begin + i, begin + i + 1, begin + i + 2, begin + i + 3});
    }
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
