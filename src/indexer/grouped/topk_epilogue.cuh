// Takes a group's scores for index_topk. If the launch's scores fit the scratch memory, they are stored for the kernel
// after. Otherwise they are streamed: between chunks a row is its k best so far and their threshold, so memory does not
// grow with its length.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/team.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/gpu/short_rows.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/grouped/scratch.cuh"
#include "indexer/grouped/target.cuh"
#include "indexer/params.h"
#include "select/bracket_select.cuh"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {

struct GroupTopkParams {
  TopkParams topk;
  GroupScratch scratch;
  int list_capacity = 0;
  int max_bracketed_size = BracketSelect<float>::max_size(8 * list_capacity, topk.k);

  [[nodiscard]] std::int64_t unscored_width() const { return topk.unscored_width(); }
};

// The list takes the scorer's spare shared memory.
class GroupTopkEpilogue {
 public:
  using Params = GroupTopkParams;

  struct Storage {
    SelectStorage select;
    RowTarget target;
    float cutoffs[kMaxGroupRows];
    bool is_streamed;
    int first_row;
  };

  __device__ GroupTopkEpilogue(Storage& storage, const IndexerParams& params, const Params& epilogue)
      : storage_(storage), params_(params), epilogue_(epilogue) {}

  __device__ void init() { storage_.select.init(); }

  // Stored scores make a job of each row. Streamed ones make one of each row of the cut group that starts in a block.
  __device__ bool start(const LaunchRows& rows, GroupPlan plan) const {
    GroupJobs& jobs = *epilogue_.scratch.jobs();
    const int max_rows = epilogue_.scratch.max_rows();
    if (Team::thread() == 0) {
      storage_.is_streamed = plan.is_streamed;
      storage_.first_row = rows.begin;
      const int count = plan.is_streamed ? gridDim.x * max_rows : rows.end - rows.begin;
      if (blockIdx.x == 0) jobs.count = plan.is_declined ? 0 : count;
    }
    if (plan.is_streamed && Team::thread() < max_rows) cut_job(Team::thread()) = {.row = -1};
    if (!plan.has_unscored_rows || plan.is_streamed || params_.max_length <= epilogue_.topk.k)
      return plan.has_unscored_rows;

    // The kernel after has blocks to spare for them, and here they would delay the keys.
#pragma unroll 1
    for (int i = blockIdx.x + Team::thread() * gridDim.x; i < rows.end - rows.begin; i += Team::kThreads * gridDim.x) {
      if (params_.length_above(rows.begin + i, rows.max_unscored_length) == 0) jobs.jobs[i] = {.row = rows.begin + i};
    }
    return false;
  }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    // Most rows are long, and finding their table line would take a search.
    if (params_.length_above(row, rows.max_unscored_length) > 0) return;
    write_short_row(params_, epilogue_.topk, row, rows.max_unscored_length, begin, end);
  }

  template <class Scorer, class Span>
  __device__ void consume(Scorer& scorer, const Span& span) const {
    consume(scorer, span, [](int, int, int, const float*) {});
  }

  // Also calls take_too(member, begin_tile, end_tile, scores) for each row's scores in each chunk.
  template <class Scorer, class Span, class Take>
  __device__ void consume(Scorer& scorer, const Span& span, Take take_too) const {
    int tile = span.begin_tile;
    do {
      const int stop =
          storage_.is_streamed ? lesser(tile + epilogue_.scratch.chunk_tiles(), span.end_tile) : span.end_tile;
      if (tile < stop) scorer.score(span, tile, stop, target(span, tile));
#pragma unroll 1
      for (int member = 0; member < span.num_rows; ++member) {
        take(span, member, tile, stop);
        take_too(member, tile, stop, target(span, tile).row(member) + tile * kTileKeys);
      }
      tile = stop;
    } while (tile < span.end_tile);
    if (!span.is_first_pass() || span.first_block != blockIdx.x) return;
    if (Team::thread() < span.num_rows) leave_job(span, Team::thread());
  }

 private:
  static constexpr int kPrefetchedScores = 32768;

  // Where position 0 of the group's rows would be, for a chunk that begins with this tile.
  __device__ OutputRows<float> target(const GroupSpan& span, int tile) const {
    if (storage_.is_streamed) return {epilogue_.scratch.chunk() - tile * kTileKeys, epilogue_.scratch.chunk_keys()};
    return {epilogue_.scratch.scores() + span.start * kTileKeys, tiles_of(span.max_length) * kTileKeys};
  }

  __device__ GroupJob& stored_job(int row) const { return epilogue_.scratch.jobs()->jobs[row - storage_.first_row]; }
  __device__ GroupJob& cut_job(int member) const {
    return epilogue_.scratch.jobs()->jobs[member * gridDim.x + blockIdx.x];
  }

  template <class Span>
  __device__ void leave_job(const Span& span, int member) const {
    const int row = span.row_of(member);
    const int length = span.lengths[member];
    const bool selects = length > epilogue_.topk.k;
    const auto offset = [&](const void* array) { return epilogue_.scratch.offset_of(array); };
    if (!storage_.is_streamed) {
      if (length == 0) return;
      stored_job(row) = {row, selects ? length : 0, offset(target(span, 0).row(member)), 0, span.line_of(member)};
    } else if (span.num_pieces > 1 && selects) {
      const Candidates pieces = epilogue_.scratch.piece(member, span.first_block, 0);
      cut_job(member) = {row, span.num_pieces * epilogue_.scratch.piece_size(), offset(pieces.scores),
                         offset(pieces.tags), span.line_of(member)};
    }
  }

  // It is not inlined, so that none of its values hold registers while the team scores.
  __device__ __noinline__ static void select_whole_row(Storage* storage, int bytes, const float* scores, int size,
                                                       int k) {
    __builtin_assume(__isShared(storage));
    __builtin_assume(__isGlobal(scores));
    const Crew team;
    team.sync();  // the target is written, and the list is free
    if (Team::is_last_warp()) storage->target.prefetch(size);
    const BracketSelect<float> select(team, storage->select.histogram, &dynamic_shared<float4>(), bytes,
                                      {scores, Warp::uniform(size)}, k);
    select.pick([] {});
    const RowTarget target = storage->target;
    target.write(team, select.positions(), k, scores);
    team.sync();  // the target is read
  }

  // Takes a row's scores for these tiles.
  template <class Span>
  __device__ void take(const Span& span, int member, int begin_tile, int end_tile) const {
    const int k = epilogue_.topk.k;
    const int length = span.lengths[member];
    const int begin = begin_tile * kTileKeys;
    const bool is_first = span.is_first_pass() && begin_tile == span.begin_tile;
    if (length == 0 || (length > k && !storage_.is_streamed) || (begin >= length && !is_first)) return;

    const float* scores = target(span, begin_tile).row(member) + begin;
    const int size = greater(lesser(end_tile * kTileKeys, length) - begin, 0);
    if (length <= k) {
      if (size == 0) return;
      return write_scored_short_row(params_, epilogue_.topk, span.row_of(member), length, span.line_of(member), scores,
                                    begin, begin + size, storage_.select.scans[0]);
    }

    // The chunks of all blocks do not fit L2, so the next row's start is sent for now.
    if (Team::thread() == 0 && member + 1 < span.num_rows && size > 0) {
      ptx::prefetch_to_l2(scores + epilogue_.scratch.chunk_keys(), round_up(lesser(size, kPrefetchedScores), 4) * 4);
    }
    if (span.num_pieces == 1 && size == length && size <= epilogue_.max_bracketed_size) {
      if (const RowTarget target = target_of(params_, epilogue_.topk, span.row_of(member), span.line_of(member));
          Warp::uniform(target.results != nullptr) != 0) {
        if (Team::thread() == 0) storage_.target = target;
        return select_whole_row(&storage_, 8 * epilogue_.list_capacity, scores, size, k);
      }
    }
    const int index = span.first_member() + member;  // in its group
    const Candidates kept = epilogue_.scratch.piece(index, span.first_block, blockIdx.x - span.first_block);
    const CandidateList list(storage_.select, &dynamic_shared<float4>(), epilogue_.list_capacity);
    const Selection best = StreamSelect<float>::pick(list, k,
                                                     {.scores = scores,
                                                      .size = size,
                                                      .first_tag = begin,
                                                      .earlier = kept,
                                                      .num_earlier = is_first ? 0 : epilogue_.scratch.piece_size(),
                                                      .cutoff = is_first ? -INFINITY : storage_.cutoffs[index]});
    if (span.num_pieces == 1 && begin + size == length) {
      return write_picks(params_, epilogue_.topk, span.row_of(member), span.line_of(member), list, best.count);
    }
    list.store_picks(kept, best.count, k);
    if (Team::thread() == 0) storage_.cutoffs[index] = best.cutoff(k);
  }

  Storage& storage_;
  const IndexerParams& params_;
  const Params& epilogue_;
};

}  // namespace kvsieve::gpu
