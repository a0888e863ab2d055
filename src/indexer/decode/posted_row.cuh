// The short way to join a cut row. Its pieces post their scores to global memory, and one block selects from them all.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/decode/sizes.h"
#include "indexer/gpu/outputs.cuh"
#include "indexer/params.h"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/team_select.cuh"

namespace kvsieve::gpu {

class PostedRow {
  static constexpr int kMaxSize = kMaxPostedRowTiles * kTileKeys;
  static constexpr int kQuads = kMaxSize / (4 * Team::kThreads);
  static constexpr int kRunKeys = kMaxSize / Team::kThreads;

 public:
  // It borrows the zeros of the rows' bins, which a launch that posts does not use.
  __device__ PostedRow(const PagedParams& params, const Exchange& exchange, const RowSpan& span)
      : params_(params),
        span_(span),
        words_(reinterpret_cast<std::uint32_t*>(&exchange.bins(0, 0)) + span.row_start * kTileKeys) {}

  // By a thread. In an engine, other kernels have pushed these zeros out of L2.
  __device__ void prefetch() const { ptx::prefetch_to_l2(words_, 4 * size()); }

  // By any thread, for each position of the piece's tiles. The score is not NaN, so its word is not 0.
  __device__ void post(int position, float score) const {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(words_ + position), "r"(~__float_as_uint(score)));
  }

  // By the team, before it selects. Looks up the first slot of each run of keys, so that no pick waits for the table.
  // The last threads do, which have the fewest tiles to score.
  __device__ void look_up(int* run_slots) const {
    const int run = Team::kThreads - 1 - Team::thread();
    if (run * kRunKeys < span_.length)
      run_slots[run] = params_.table_line(span_.row).slot(params_.cache, run * kRunKeys);
  }

  // By one team, which waits for the other pieces. It leaves the row's scores in the list.
  __device__ void select(const TopkParams& topk, const CandidateList& list, const int* run_slots) const {
    using Select = TeamSelect<std::uint32_t>;
    const bool is_plain = params_.cache.granule_size() >= kRunKeys && takes_four_slots(topk, span_.row);
    collect(list);
    Select select(list.storage(), list.entries().scores, size());
    select.decide(topk.k, true);
    const Select::Places places = select.places();

    // Passing the picks through shared memory lets warps write whole lines.
    int* const picks = list.entries().tags;
    int* next = picks + places.first;
#pragma unroll
    for (int i = 0; i < (kQuads | 1); ++i) {
      if (i >= own_quads() || places.own == 0) break;
      const unsigned position = 4 * (Team::thread() * own_quads() + i);
      const int first = is_plain ? run_slots[position / kRunKeys % Team::kThreads] + position % kRunKeys : position;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if ((places.own >> (4 * i + j) & 1U) != 0) *next++ = first + j;
      }
    }
    if (__builtin_expect(places.total < topk.k, 0)) {
#pragma unroll 1
      for (int i = places.total + Team::thread(); i < topk.k; i += Team::kThreads) picks[i] = -1;
    }
    Team::sync();  // the picks are in order

#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (quad(i) < size() / 4) reinterpret_cast<int4*>(words_)[quad(i)] = {};
    }
    if (__builtin_expect(is_plain, 1)) {
#pragma unroll 1
      for (int i = Team::thread(); 4 * i < topk.k; i += Team::kThreads)
        reinterpret_cast<int4*>(topk.slots.row(span_.row))[i] = reinterpret_cast<const int4*>(picks)[i];
      return;
    }
    const TableLine line = params_.table_line(span_.row);
#pragma unroll 1
    for (int i = Team::thread(); i < topk.k; i += Team::kThreads) {
      const int position = picks[i];
      write_pick(params_, topk, span_.row, i, position >= 0 ? line.seen_slot(params_.cache, position) : -1, position,
                 position >= 0 ? list.entries().scores[position] : -INFINITY);
    }
  }

  __device__ int size() const { return tiles_of(span_.length) * kTileKeys; }

 private:
  // Neighbouring threads read neighbouring quads, and then each selects from a run of its own.
  __device__ static int quad(int i) { return Team::thread() + i * Team::kThreads; }
  __device__ int own_quads() const { return OwnScores<std::uint32_t>::quads_each(size(), Team::kThreads); }

  // Moves the scores to the list, and counts them. Reads past the end repeat the last, so that all start together.
  __device__ void collect(const CandidateList& list) const {
    uint4 quads[kQuads];
    for (unsigned least = 0; __any_sync(Warp::kAll, least == 0);) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        quads[i] = __builtin_bit_cast(uint4, ptx::load_fresh_pairs(words_ + lesser(4 * quad(i), size() - 4)));
      least = ~0U;
#pragma unroll
      for (const uint4& words : quads) least = min(min(min(least, words.x), words.y), min(words.z, words.w));
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (4 * quad(i) >= size()) break;
      const auto four = __builtin_bit_cast(float4, uint4{~quads[i].x, ~quads[i].y, ~quads[i].z, ~quads[i].w});
      count_four(list.storage(), four);
      reinterpret_cast<float4*>(list.entries().scores)[quad(i)] = four;
    }
    Warp::rejoin();
  }

  const PagedParams& params_;
  const RowSpan& span_;
  std::uint32_t* words_;
};

}  // namespace kvsieve::gpu
