// topk's rows as select_kernel takes them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/row_target.cuh"
#include "select/select_kernel.cuh"
#include "topk/gpu/results.cuh"
#include "topk/params.h"

namespace kvsieve::gpu {

// Whether StreamedRows::target() gives any.
inline bool has_targets(const SelectionParams& params) {
  if (params.block_pages.page_table != nullptr) return false;
  return !params.table.given() || (!params.table.first.is_int64 && std::has_single_bit<unsigned>(params.page_size));
}

template <class ScoreType>
struct StreamedRows {
  using Score = ScoreType;

  SelectionParams params;

  __device__ int count() const { return params.num_rows; }

  __device__ SelectJob<Score> job(int row) const {
    const ScoreRow scores = params.score_row(row);
    return {params.needs_scores(scores.length) ? scores.length : 0, first_score(scores), nullptr};
  }

  // None for MiniMax's pages, or for page ids that take more than a shift or 32 bits.
  __device__ RowTarget target(int row) const {
    const ResultMap map = params.result_map(row);
    const int page_size = params.page_size;
    if (params.block_pages.page_table != nullptr) return {};
    RowTarget target{
        .results = params.out_row(row), .offset = static_cast<unsigned>(map.offset), .needs_all = params.fills};
    if (params.out_positions != nullptr) target.positions = params.out_positions + row * params.out_positions_stride;
    if (!params.table.given()) return target;
    if (map.pages.is_int64 || __popc(page_size) != 1) return {};
    target.set_pages(map.pages, __ffs(page_size) - 1);
    return target;
  }

  // The page ids, at even steps.
  __device__ void prefetch(int row, int first, int size) const {
    if (!params.table.given() || size == 0 || Warp::index() != Team::kWarps - 1) return;
    const ResultMap map = params.result_map(row);
    const int position = first + Warp::lane() * (size / Warp::kThreads);
    ptx::prefetch_to_l1(map.pages.shifted(map.page_size.quotient(position) * map.pages.stride).data);
  }

  // A whole row finds out as it is written whether a pick is unseen. A piece must know before.
  __device__ int check(int row, int first, int size, const CandidateList& list, int list_size) const {
    if (!params.table.given()) return list_size;
    const ResultMap map = params.result_map(row);
    bool has_unseen = false;
#pragma unroll 4
    for (int page = map.page_size.quotient(first) + Team::thread(); page <= map.page_size.quotient(first + size - 1);
         page += Team::kThreads) {
      has_unseen |=
          !map.sees(static_cast<int>(lesser<std::int64_t>((page + std::int64_t{1}) * map.page_size, first + size) - 1));
    }
    if (!Team::sync_any(has_unseen)) return list_size;
    list.storage().take_own_bins();
    return list.keep_picks<true>(pick_again(row, first, size, list, false));
  }

  __device__ bool needs_all() const { return params.fills; }

  __device__ static bool is_plain() { return true; }

  template <bool kIsPlain>
  __device__ auto writer(int row, const CandidateList& list) const {
    std::int32_t* positions =
        params.out_positions != nullptr ? params.out_positions + row * params.out_positions_stride : nullptr;
    return [map = params.result_map(row), out = params.out_row(row), positions, tags = list.entries().tags](int entry,
                                                                                                            int index) {
      const int position = index >= 0 ? tags[index] : -1;
      out[entry] = index >= 0 ? map.result(position) : -1;
      if (positions != nullptr) positions[entry] = position;
    };
  }

  // A row that needs no scores comes with a count of -1.
  __device__ void write(int row, const CandidateList& list, int count) const {
    bool is_short = count < 0;
    bool by_kind = is_short || !params.table.given();
    if (is_short) count = params.score_row(row).length;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      if (is_short || !params.fills || count == params.k || (by_kind && !is_first)) {
        const bool met_unseen = write_results(
            params, row, count, [&](int i) { return is_short ? i : list.entries().tags[list.picks()[i]]; });
        if (!is_first || !params.table.given() || !Team::sync_any(met_unseen)) return;
      }
      by_kind |= !is_first;
      is_short = false;
      count = pick_again(row, 0, params.score_row(row).length, list, by_kind);
    }
  }

 private:
  __device__ const Score* first_score(ScoreRow row) const {
    return static_cast<const Score*>(params.scores) + row.offset;
  }

  // The slow route, which looks every position up. `by_kind` is for rows with at most k scores above -inf: these all
  // rank alike, and so do the others, below them.
  //
  // As a call of its own it would make the compiler lose track of the lanes in JobBatch::select: see Warp::rejoin.
  __device__ int pick_again(int row, int first, int length, CandidateList list, bool by_kind) const {
    const Score* scores = first_score(params.score_row(row));
    const ResultMap map = params.result_map(row);
    Team::sync();  // the list is read
#pragma unroll 1
    for (int next = first, size = 0;;) {
      const int added = lesser(list.capacity() - size, first + length - next);
#pragma unroll 1
      for (int i = Team::thread(); i < added; i += Team::kThreads) {
        float score = pickable(static_cast<float>(scores[next + i]));
        if (by_kind) score = score > -INFINITY ? 1.0F : 0.0F;
        list.entries().set(size + i, map.sees(next + i) ? score : -INFINITY, next + i);
      }
      next += added;
      const int count = list.pick_best(size + added, params.k).count;
      if (next == first + length) return count;
      size = list.keep_picks(count);
    }
  }
};

}  // namespace kvsieve::gpu
