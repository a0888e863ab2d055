// The part of a row of given scores that one block of a cluster holds.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/score_types.cuh"
#include "select/select_kernel.cuh"
#include "topk/params.h"

namespace kvsieve::gpu {

// The row is cut at aligned fours, so up to three placeholders come before and after it.
template <class Score>
class RowPart {
 public:
  __device__ explicit RowPart(const SelectJob<Score>& job) : row_(job.scores), length_(job.size) {
    const int shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(row_) / sizeof(Score) % 4);
    const int fours = (shift + length_ + 3) >> 2;
    const int each = static_cast<int>(ceil_div<unsigned>(fours, Cluster::size()));
    first_ = 4 * each * Cluster::rank() - shift;
    fours_ = greater(lesser(each, fours - each * Cluster::rank()), 0);
  }

  __device__ int first_position() const { return first_; }
  __device__ int size() const { return 4 * fours_; }

  // Of the whole row, and so the same in every block.
  template <int kSize>
  __device__ Score sample(int index) const {
    return row_[(2 * index + 1) * length_ / (2 * kSize)];
  }

  // For the picks, at even steps over the part.
  __device__ void prefetch_pages(const ResultMap& map) const {
    if (map.pages.data == nullptr) return;
    const int position = lesser(greater(first_ + size() * Team::thread() / Team::kThreads, 0), length_ - 1);
    ptx::prefetch_to_l1(map.pages.shifted(map.page_size.quotient(position) * map.pages.stride).data);
  }

  // The first and the last four go score by score, since the row may hold only some of them.
  __device__ void load(float* target) const {
    constexpr int kBatch = 8;
    const int from_end = Team::kThreads - 1 - Team::thread();
    const bool takes_edge = from_end < lesser(size(), 8);
    const int edge = from_end < 4 ? from_end : size() - 8 + from_end;
    const bool has_edge = takes_edge && first_ + edge >= 0 && first_ + edge < length_;
    Score edge_score = {};
    if (has_edge) edge_score = row_[first_ + edge];

    const auto* source = reinterpret_cast<const FourScores<Score>*>(row_ + first_);
#pragma unroll 1
    for (int first = 1 + Team::thread(); first < fours_ - 1; first += kBatch * Team::kThreads) {
      FourScores<Score> fours[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j * Team::kThreads < fours_ - 1 - first) fours[j] = source[first + j * Team::kThreads];
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j * Team::kThreads >= fours_ - 1 - first) break;
        reinterpret_cast<float4*>(target)[first + j * Team::kThreads] = pickable(fours[j].widened());
      }
    }
    if (takes_edge) target[edge] = has_edge ? pickable(static_cast<float>(edge_score)) : -INFINITY;
  }

 private:
  const Score* row_;
  int length_;
  int first_;
  int fours_;
};

}  // namespace kvsieve::gpu
