// One warp's passes over candidates in global memory, which leave out those below a bound.
#pragma once

#include <cmath>

#include "common/team.cuh"
#include "select/candidate_list.cuh"

namespace kvsieve::gpu {

class WarpFilter {
 public:
  // `source` is aligned to 16 bytes and `size` is a multiple of four.
  __device__ WarpFilter(const Candidates& source, int size, float bound)
      : source_(source), size_(size), bound_(bound) {}

  __device__ int count() const {
    constexpr int kBatch = 8;
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < size_; first += kBatch * kStride) {
      float4 scores[kBatch];
      load(scores, first);
#pragma unroll
      for (const float4 four : scores) count += passing(four);
    }
    return Warp::sum(count);
  }

  // Starts to copy them into a List, in order.
  template <class List>
  __device__ void start_loading(Candidates target) const {
    constexpr int kBatch = 4;  // one byte of a prefix sum for each
#pragma unroll 1
    for (int first = 0; first < size_; first += kBatch * kStride) {
      float4 scores[kBatch];
      load(scores, first);
      unsigned own = 0;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) own += static_cast<unsigned>(passing(scores[j])) << 8 * j;
      const unsigned through = Warp::inclusive_sum(own);
      const unsigned totals = Warp::from_lane(through, Warp::kThreads - 1);

#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        int next = static_cast<int>((through - own) >> 8 * j & 0xff);
        const int* tag = source_.tags + first + j * kStride + 4 * Warp::lane();
        for (const float score : {scores[j].x, scores[j].y, scores[j].z, scores[j].w}) {
          if (score >= bound_) {
            target.scores[next] = score;
            List::start_loading(target.tags + next++, tag);
          }
          ++tag;
        }
        target = target.from(static_cast<int>(totals >> 8 * j & 0xff));
      }
    }
  }

 private:
  static constexpr int kStride = 4 * Warp::kThreads;

  // Past the end there is NaN, which passes no bound.
  template <int kBatch>
  __device__ void load(float4 (&scores)[kBatch], int first) const {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int index = first + j * kStride + 4 * Warp::lane();
      scores[j] = index < size_ ? *reinterpret_cast<const float4*>(source_.scores + index) : float4{NAN, NAN, NAN, NAN};
    }
  }

  __device__ int passing(float4 four) const {
    return (four.x >= bound_) + (four.y >= bound_) + (four.z >= bound_) + (four.w >= bound_);
  }

  Candidates source_;
  int size_;
  float bound_;
};

}  // namespace kvsieve::gpu
