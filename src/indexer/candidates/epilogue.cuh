// Takes a group's scores for index_topk with out_candidates. Keys are picked as without. The maxima of a row's blocks
// then go the way of its scores, stored or streamed, in scratch memory of their own.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/team.cuh"
#include "indexer/candidates/maxima.cuh"
#include "indexer/candidates/select.cuh"
#include "indexer/grouped/topk_epilogue.cuh"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

class CandidatesEpilogue {
 public:
  struct Params {
    GroupTopkParams keys;
    WantedCandidates wanted;
    GroupScratch scratch;  // split off that of the keys
    int list_capacity = 0;

    [[nodiscard]] std::int64_t unscored_width() const { return keys.unscored_width(); }
  };

  struct Storage {
    GroupTopkEpilogue::Storage keys;
    float cutoffs[kMaxGroupRows];
  };

  __device__ CandidatesEpilogue(Storage& storage, const IndexerParams& params, const Params& epilogue)
      : storage_(storage), epilogue_(epilogue), keys_(storage.keys, params, epilogue.keys) {}

  __device__ void init() { keys_.init(); }
  __device__ bool start(const LaunchRows& rows, GroupPlan plan) const { return keys_.start(rows, plan); }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    keys_.write_unscored(rows, row, begin, end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const GroupSpan& span) const {
    keys_.consume(scorer, span, [&](int member, int begin_tile, int end_tile, const float* scores) {
      take(span, member, begin_tile * kTileKeys, end_tile * kTileKeys, scores);
    });
  }

 private:
  // Takes a row's scores for positions begin .. end. No block lies across a tile's edge.
  __device__ void take(const GroupSpan& span, int member, int begin, int end, const float* scores) const {
    static_assert(kTileKeys % kMaxCandidateSize == 0);
    const WantedCandidates& wanted = epilogue_.wanted;
    const GroupScratch& scratch = epilogue_.scratch;
    const int length = span.lengths[member];
    const int num_ranked = wanted.num_ranked(length);
    const bool is_first = begin == span.begin_tile * kTileKeys;
    if (num_ranked == 0 || (begin >= length && !is_first)) return;

    const int first = begin >> wanted.shift;
    const int size = greater(lesser(end >> wanted.shift, num_ranked) - first, 0);
    float* maxima = scratch.scores() + (epilogue_.keys.scratch.offset_of(scores) >> wanted.shift);
    write_block_maxima(scores, wanted.size(), maxima, size);
    if (is_first && span.first_block == blockIdx.x && Team::thread() == 0) leave_job(span, member, maxima - first);
    if (!storage_.keys.is_streamed) return;

    // The selection's first sync orders the maxima before its reads.
    const int k = wanted.num_chosen();
    const Candidates kept = scratch.piece(member, span.first_block, blockIdx.x - span.first_block);
    const CandidateList list(storage_.keys.select, &dynamic_shared<float4>(), epilogue_.list_capacity);
    const Selection best = StreamSelect<float>::pick(list, k,
                                                     {.scores = maxima,
                                                      .size = size,
                                                      .first_tag = first,
                                                      .earlier = kept,
                                                      .num_earlier = is_first ? 0 : scratch.piece_size(),
                                                      .cutoff = is_first ? -INFINITY : storage_.cutoffs[member]});
    if (span.num_pieces == 1 && end >= length) {
      return write_chosen_blocks(wanted, span.row_of(member), length, list, best.count);
    }
    list.store_picks(kept, best.count, k);
    if (Team::thread() == 0) storage_.cutoffs[member] = best.cutoff(k);
  }

  // For select_blocks: the stored maxima, the pieces of a cut row, or nothing.
  __device__ void leave_job(const GroupSpan& span, int member, const float* row_maxima) const {
    const GroupScratch& scratch = epilogue_.scratch;
    const int row = span.row_of(member);
    GroupJob& job = scratch.jobs()->jobs[row - storage_.keys.first_row];
    if (!storage_.keys.is_streamed) {
      job = {row, epilogue_.wanted.num_ranked(span.lengths[member]), scratch.offset_of(row_maxima), 0};
    } else {
      const Candidates pieces = scratch.piece(member, span.first_block, 0);
      job = {row, span.num_pieces > 1 ? span.num_pieces * scratch.piece_size() : 0, scratch.offset_of(pieces.scores),
             scratch.offset_of(pieces.tags)};
    }
  }

  Storage& storage_;
  const Params& epilogue_;
  GroupTopkEpilogue keys_;
};

}  // namespace kvsieve::gpu
