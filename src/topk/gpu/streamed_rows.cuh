// topk's rows as select_kernel takes them.
#pragma once

#include <cmath>

#include "cuda/team.cuh"
#include "select/select_kernel.cuh"
#include "topk/gpu/results.cuh"
#include "topk/params.h"

namespace kvsieve::gpu {

template <class ScoreType>
struct StreamedRows {
  using Score = ScoreType;

  SelectionParams params;

  __device__ int count() const { return params.num_rows; }

  __device__ SelectJob<Score> job(int row) const {
    const ScoreRow scores = params.score_row(row);
    return {params.needs_scores(scores.length) ? scores.length : 0, first_score(scores), nullptr};
  }

  // A row that needs no scores comes with a count of -1.
  __device__ void write(int row, const StreamList& list, int count) const {
    bool is_short = count < 0;
    bool by_kind = is_short || !params.table.given();
    if (is_short) count = params.score_row(row).length;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      if (is_short || !params.fills || count == params.k || (by_kind && !is_first)) {
        const auto position_of = [&](int i) { return is_short ? i : list.entries().tags[list.picks()[i]]; };
        const bool met_unseen = write_results(params, row, count, position_of);
        if (!is_first || !params.table.given() || !Team::sync_any(met_unseen)) return;
      }
      by_kind |= !is_first;
      is_short = false;
      count = pick_again(row, list, by_kind);
    }
  }

 private:
  __device__ const Score* first_score(ScoreRow row) const {
    return static_cast<const Score*>(params.scores) + row.offset;
  }

  // The slow route, which looks every position up. `by_kind` is for rows with at most k scores above -inf: these all
  // rank alike, and so do the others, below them.
  __device__ int pick_again(int row, const StreamList& list, bool by_kind) const {
    const ScoreRow scores = params.score_row(row);
    const ResultMap map = params.result_map(row);
    Team::sync();  // the list is read
#pragma unroll 1
    for (int next = 0, size = 0;;) {
      const int added = lesser(list.capacity() - size, scores.length - next);
#pragma unroll 1
      for (int i = Team::thread(); i < added; i += Team::kThreads) {
        float score = pickable(static_cast<float>(first_score(scores)[next + i]));
        if (by_kind) score = score > -INFINITY ? 1.0F : 0.0F;
        list.entries().set(size + i, map.sees(next + i) ? score : -INFINITY, next + i);
      }
      next += added;
      const int count = list.pick_best(size + added, params.k).count;
      if (next == scores.length) return count;
      size = round_up(count, 4);
      list.keep_picks(count, size);
    }
  }
};

}  // namespace kvsieve::gpu
