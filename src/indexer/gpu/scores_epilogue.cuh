// Writes every score to the caller's matrix.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// For either kernel, whose parameters are `Indexer`.
template <class Indexer>
class ScoresEpilogue {
 public:
  using Params = ScoresParams;
  struct Storage {};

  __device__ ScoresEpilogue(Storage& /*storage*/, const Indexer& params, const Params& epilogue)
      : params_(params), epilogue_(epilogue) {}

  __device__ void init() {}
  __device__ void announce(const DecodePlan& /*plan*/) const {}
  __device__ void start(const DecodePlan& /*plan*/) {}
  __device__ void finish() const {}
  __device__ bool start(const LaunchRows& /*rows*/, GroupPlan /*plan*/) const { return epilogue_.clean; }

  __device__ void write_unscored(const LaunchRows& /*rows*/, int row, std::int64_t begin, std::int64_t end) const {
    float* scores = epilogue_.scores.row(row);
    const std::int64_t first = epilogue_.first_column(params_, row);
    clean(scores, begin, lesser(end, first));
    clean(scores, greater(begin, first + params_.length(row)), end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const RowSpan& span) const {
    float* scores = epilogue_.scores.row(span.row);
    scorer.score(span, span.begin_tile, span.end_tile, [&](int position, int /*slot*/, float score) {
      if (position < span.length) scores[position] = score;
    });
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const GroupSpan& span) const {
    float* scores = epilogue_.scores.row(span.row) + epilogue_.first_column(params_, span.row);
    if (span.begin_tile == span.end_tile) return;
    scorer.score(span, span.begin_tile, span.end_tile, {scores, epilogue_.scores.row_stride});
  }

 private:
  // A warp's stores stay aligned to 128 bytes of the row.
  __device__ static void clean(float* scores, std::int64_t begin, std::int64_t end) {
    for (std::int64_t column = (begin & -Warp::kThreads) + Warp::lane(); column < end; column += Warp::kThreads) {
      if (column >= begin) scores[column] = -INFINITY;
    }
  }

  const Indexer& params_;
  const Params& epilogue_;
};

}  // namespace kvsieve::gpu
