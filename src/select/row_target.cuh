// Where a row's picks go, in the few words that most calls need. Working them out once for a row, apart from the
// writing, takes most of the instructions off its path.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/index_array.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/crew.cuh"

namespace kvsieve::gpu {

// Stored scores would otherwise be written from L2 to memory, under the reads of whatever runs next. A row's room is
// whole lines, unless the workspace is aligned to less.
template <class Score>
__device__ void discard(Crew crew, const Score* scores, int size) {
  constexpr int kLineScores = ptx::kLineBytes / sizeof(Score);
  if (reinterpret_cast<std::uintptr_t>(scores) % ptx::kLineBytes != 0) return;
#pragma unroll 1
  for (int i = kLineScores * crew.thread(); i < size; i += kLineScores * crew.threads()) ptx::discard_line(scores + i);
}

// A result is the position's slot if there are pages, and otherwise the position plus `offset`.
struct alignas(16) RowTarget {
  std::int32_t* results = nullptr;    // null if the row's outputs do not have this form
  std::int32_t* positions = nullptr;  // optional
  float* scores = nullptr;            // optional
  const char* pages = nullptr;
  unsigned page_step_bytes = 0;
  int page_shift = 31;
  unsigned offset = 0;
  bool needs_all = false;        // a row with fewer than k picks is written in another way
  bool discards_scores = false;  // nothing reads the row's scores again

  // Only the low 32 bits of the ids are read.
  __device__ void set_pages(IndexArray ids, int shift) {
    const std::int64_t step_bytes = ids.stride * (ids.is_int64 ? 8 : 4);
    if (step_bytes < 0 || step_bytes > INT32_MAX) results = nullptr;
    pages = static_cast<const char*>(ids.data);
    page_step_bytes = static_cast<unsigned>(step_bytes);
    page_shift = shift;
  }

  // By a warp: the page ids of a row this long, at even steps.
  __device__ void prefetch(int size) const {
    if (pages != nullptr) ptx::prefetch_to_l1(page_of(Warp::lane() * (size >> 5)));
  }

  // By a crew, from k positions that are padded with -1. Returns whether this thread met a slot that is negative or
  // beyond an int32.
  template <class Score>
  __device__ bool write(Crew crew, const int* picks, int k, const Score* row_scores) const {
    constexpr int kBatch = 4;
    __builtin_assume(__isGlobal(results));
    unsigned all_ids = 0;
#pragma unroll 1
    for (int first = crew.thread(); first < k; first += kBatch * crew.threads()) {
      int own[kBatch];
      unsigned ids[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        own[i] = i * crew.threads() < k - first ? picks[first + i * crew.threads()] : -1;
        if (pages != nullptr && own[i] >= 0) ids[i] = __ldca(page_of(own[i]));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned result = (ids[i] << page_shift) + (own[i] & ~(~0U << page_shift)) + offset;
        if (i * crew.threads() < k - first)
          results[first + i * crew.threads()] = static_cast<int>(result) | own[i] >> 31;
        all_ids |= ids[i];
      }
    }
    if (__builtin_expect(positions != nullptr || scores != nullptr, 0)) {
#pragma unroll 1
      for (int i = crew.thread(); i < k; i += crew.threads()) {
        if (positions != nullptr) positions[i] = picks[i];
        if (scores != nullptr) scores[i] = picks[i] >= 0 ? static_cast<float>(row_scores[picks[i]]) : -INFINITY;
      }
    }
    return all_ids >> (31 - page_shift) != 0;
  }

 private:
  __device__ const unsigned* page_of(unsigned position) const {
    return reinterpret_cast<const unsigned*>(pages + std::uint64_t{position >> page_shift} * page_step_bytes);
  }
};

}  // namespace kvsieve::gpu
