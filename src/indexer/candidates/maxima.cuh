// The maxima of a row's blocks, by which out_candidates chooses.
#pragma once

#include <cmath>

#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/grouped/scratch.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// NaN is left out.
__device__ __forceinline__ float higher(float best, float score) { return fmaxf(best, score); }
__device__ __forceinline__ float higher(float best, float4 four) {
  return fmaxf(fmaxf(best, fmaxf(four.x, four.y)), fmaxf(four.z, four.w));
}

// The team writes the maxima of `count` blocks of so many loads each. It is not inlined, so that none of its values
// hold registers while the caller scores.
template <class Load>
__device__ __noinline__ void write_maxima(const Load* scores, int loads, float* maxima, int count) {
  constexpr int kBatch = 8;
  __builtin_assume(__isGlobal(maxima));
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch * Team::kThreads) {
    const auto block = [&](int i) { return first + i * Team::kThreads + Team::thread(); };
    float best[kBatch];
#pragma unroll
    for (float& score : best) score = -INFINITY;
#pragma unroll 1
    for (int load = 0; load < loads; ++load) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) best[i] = higher(best[i], scores[lesser(block(i), count - 1) * loads + load]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (block(i) < count) maxima[block(i)] = best[i];
    }
  }
}

__device__ __forceinline__ void write_block_maxima(const float* scores, int block_size, float* maxima, int count) {
  if (block_size >= 4) return write_maxima(reinterpret_cast<const float4*>(scores), block_size / 4, maxima, count);
  write_maxima(scores, block_size, maxima, count);
}

// Where decode_kernel leaves them for select_blocks.
struct DecodeMaxima {
  WantedCandidates wanted;  // not given for a call without
  GroupScratch scratch;     // with the jobs
  int first_row = 0;
  OutputRows<float> rows;  // from `first_row` on

  // By the team, which has just written the scores of positions begin .. end. These are whole tiles. It syncs before
  // and after if the call has out_candidates.
  __device__ void take(const RowSpan& span, int begin, int end, const float* scores) const {
    if (__builtin_expect(wanted.count > 0, 0)) write(*this, span.row, span.length, begin, end, scores);
  }

 private:
  __device__ __noinline__ static void write(const DecodeMaxima& self, int row, int length, int begin, int end,
                                            const float* scores) {
    const WantedCandidates& wanted = self.wanted;
    const int num_ranked = wanted.num_ranked(length);
    const int first = begin >> wanted.shift;
    float* maxima = self.rows.row(row - self.first_row);
    if (begin == 0 && Team::thread() == 0)
      self.scratch.jobs()->jobs[row - self.first_row] = {row, num_ranked, self.scratch.offset_of(maxima), 0};
    Team::sync();  // the scores are written
    write_block_maxima(scores, wanted.size(), maxima + first, lesser(end >> wanted.shift, num_ranked) - first);
    Team::sync();  // they are read
  }
};

}  // namespace kvsieve::gpu
