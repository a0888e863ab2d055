// Exact top-k of rows that fit the registers of a few warps, one block for each row.
//
// The block halves a range of scores until exactly k reach its middle, or the range holds only ties. A step costs two
// instructions a score and one sum, which on a short row is less than the fixed costs of a histogram.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "select/score_bins.cuh"
#include "select/score_filter.cuh"
#include "topk/gpu/results.cuh"
#include "topk/params.h"

namespace kvsieve::gpu {

// The picks' positions follow this.
struct alignas(16) NarrowStorage {
  int exchanged[2][Team::kWarps];
};

// A warp holds a run of 32 * kValues scores, dealt out to its lanes. NaN stands for a score that cannot be picked.
template <int kValues>
class NarrowRow {
 public:
  __device__ explicit NarrowRow(NarrowStorage& storage) : storage_(storage) {}

  __device__ static int position(int i) { return (Warp::index() * kValues + i) * Warp::kThreads + Warp::lane(); }

  // Bit i of `unseen` leaves out position(i). A row of at most k scores is all ties.
  template <class Score>
  __device__ void load(const Score* scores, int length, int k, bool fills, std::uint32_t unseen) {
    const Score* own = scores + position(0);
    const int left = length - position(0);
    const int to_read = length > k ? left : 0;
    Score raw[kValues] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i * Warp::kThreads < to_read) raw[i] = own[i * Warp::kThreads];
    }
    const std::uint32_t seen = ~unseen & __funnelshift_lc(~0U, 0U, greater(left + Warp::kThreads - 1, 0) >> 5);
    const float lowest = fills ? -INFINITY : NAN;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const auto score = static_cast<float>(raw[i]);
      values_[i] = (seen >> i & 1U) == 0 ? NAN : (score > -INFINITY ? score : lowest);
    }
  }

  // Writes the positions of the k best, ascending, and syncs. Returns their number.
  __device__ int pick(int k, int* picks) {
    bool splits_ties = true;
    const float threshold = find_threshold(k, splits_ties);
    const std::uint32_t sure = mask([&](float value) { return value > threshold; });
    std::uint32_t ties = splits_ties ? mask([&](float value) { return value == threshold; }) : 0;

    const int own = __popc(sure) | __popc(ties) << 16;
    const int through = Warp::inclusive_sum(own);
    const int warp_total = exchange(Warp::from_lane(through, Warp::kThreads - 1), 0);
    const int before = Warp::sum(Warp::lane() < Warp::index() ? warp_total : 0) + through - own;
    const int total = Warp::sum(warp_total);
    const int wanted_ties = lesser(k - (total & 0xffff), total >> 16);
    if (before >> 16 >= wanted_ties) ties = 0;
    while (ties != 0 && (before >> 16) + __popc(ties) > wanted_ties)
      ties ^= 0x80000000U >> __clz(static_cast<int>(ties));

    ScoreFilter<float>::write_indices(sure | ties, (Warp::index() * kValues + Warp::lane()) * Warp::kThreads,
                                      picks + (before & 0xffff) + lesser(before >> 16, wanted_ties));
    __syncthreads();
    return (total & 0xffff) + wanted_ties;
  }

 private:
  static constexpr int kStepsBetweenTrims = 8;
  static constexpr int kLinearSteps = 16;

  // Lane w gets warp w's value, and later lanes get `other`. Syncs.
  __device__ int exchange(int value, int other) {
    if (blockDim.x == Warp::kThreads) return Warp::lane() == 0 ? value : other;
    int* values = storage_.exchanged[turn_ ^= 1];
    values[Warp::index()] = value;
    __syncthreads();
    return Warp::lane() * Warp::kThreads < blockDim.x ? values[Warp::lane()] : other;
  }

  __device__ int block_max(int value) {
    return __reduce_max_sync(Warp::kAll, exchange(__reduce_max_sync(Warp::kAll, value), INT32_MIN));
  }

  __device__ int count_reaching(float bound) {
    float counts[2] = {};  // counting in floats takes fewer instructions
#pragma unroll
    for (int i = 0; i < kValues; ++i) counts[i % 2] += values_[i] >= bound ? 1.0F : 0.0F;
    // The sum ends in the low bits of a float of 2^23 and more.
    const int own = __float_as_int(counts[0] + counts[1] + 0x1p23F) & 0xff;
    return Warp::sum(exchange(Warp::sum(own), 0));
  }

  // Moves both ends of a range of score_order in to the nearest scores.
  __device__ void trim(int& low, int& high) {
    float least = INFINITY;
    float most = -INFINITY;
#pragma unroll
    for (const float value : values_) {
      if (value >= score_of_order(low)) least = fminf(least, value);
      if (value <= score_of_order(high)) most = fmaxf(most, value);
    }
    low = ~block_max(~score_order(least));
    high = block_max(score_order(most));
  }

  // All scores above the threshold are picks. With `splits_ties`, the first of those at it fill up the rest.
  __device__ float find_threshold(int k, bool& splits_ties) {
    int low = score_order(-INFINITY);
    int high = score_order(INFINITY);
#pragma unroll 1
    for (int step = 0; low < high; ++step) {
      if (step % kStepsBetweenTrims == 0) trim(low, high);
      if (low >= high) break;
      // Halving the scores' values suits real ones. Halving their bits ends in 32 steps, whatever they are.
      int middle = score_order(0.5F * score_of_order(low) + 0.5F * score_of_order(high));
      if (step >= kLinearSteps || middle <= low || middle > high)
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1);
      const int count = count_reaching(score_of_order(middle));
      if (count == k && score_of_order(middle) != 0.0F) {
        splits_ties = false;
        return score_of_order(middle - 1);
      }
      if (count >= k) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return score_of_order(low);
  }

  // Lane i gets the bits of the 32 positions from position(i) of lane 0 on.
  template <class Test>
  __device__ std::uint32_t mask(Test test) const {
    std::uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const std::uint32_t bits = __ballot_sync(Warp::kAll, test(values_[i]));
      if (Warp::lane() == i) own = bits;
    }
    return own;
  }

  NarrowStorage& storage_;
  float values_[kValues];
  int turn_ = 0;
};

template <class Score, int kValues>
__global__ void __launch_bounds__(Team::kThreads, 2) narrow_kernel(const __grid_constant__ SelectionParams params) {
  auto& storage = dynamic_shared<NarrowStorage>();
  int* picks = reinterpret_cast<int*>(&storage + 1);
  ptx::let_next_kernel_launch();
  ptx::wait_for_earlier_kernels();

  const int row = static_cast<int>(blockIdx.x);
  const ScoreRow scores = params.score_row(row);
  NarrowRow<kValues> values(storage);
  std::uint32_t unseen = 0;
#pragma unroll 1
  while (true) {
    values.load(static_cast<const Score*>(params.scores) + scores.offset, scores.length, params.k, params.fills,
                unseen);
    const int count = values.pick(params.k, picks);
    const bool met_unseen = write_results(params, row, count, [&](int i) { return picks[i]; });
    if (params.table.entries.data == nullptr || __syncthreads_or(met_unseen) == 0) return;

    const ResultMap map = params.result_map(row);
#pragma unroll 1
    for (int i = 0; i < kValues && values.position(i) < scores.length; ++i)
      unseen |= map.sees(values.position(i)) ? 0 : 1U << i;
  }
}

}  // namespace kvsieve::gpu
