// Takes a group's scores for index_topk with `keep`. It marks the kept keys in each chunk, and then picks as usual.
#pragma once

#include <cstdint>

#include "cuda/team.cuh"
#include "indexer/grouped/topk_epilogue.cuh"

namespace kvsieve::gpu {

// By the team. It is not inlined, so that none of its values hold registers while the caller scores.
__device__ __noinline__ inline void mark_kept_keys(KeptEnds keep, const PagedCache& cache, const GroupSpan& span,
                                                   int begin, int end, OutputRows<float> target) {
#pragma unroll 1
  for (int member = 0; member < span.num_rows; ++member) {
    keep.mark(cache, span.line, span.lengths[member], begin, end, target.row(member) + begin, Team::thread(),
              Team::kThreads);
  }
}

class KeepEpilogue : public GroupTopkEpilogue {
 public:
  struct Params {
    GroupTopkParams keys;
    KeptEnds keep;

    [[nodiscard]] std::int64_t unscored_width() const { return keys.unscored_width(); }
  };

  __device__ KeepEpilogue(Storage& storage, const IndexerParams& params, const Params& epilogue)
      : GroupTopkEpilogue(storage, params, epilogue.keys), cache_(params.cache), keep_(epilogue.keep) {}

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const GroupSpan& span) const {
    Marking<Scorer> marking{scorer, cache_, keep_};
    GroupTopkEpilogue::consume(marking, span);
  }

 private:
  template <class Scorer>
  struct Marking {
    Scorer& scorer;
    const PagedCache& cache;
    const KeptEnds& keep;

    __device__ void score(const GroupSpan& span, int begin_tile, int end_tile, OutputRows<float> target) const {
      scorer.score(span, begin_tile, end_tile, target);
      mark_kept_keys(keep, cache, span, begin_tile * kTileKeys, end_tile * kTileKeys, target);
      Warp::rejoin();
      Team::sync();  // the marks are written
    }
  };

  const PagedCache& cache_;
  const KeptEnds& keep_;
};

}  // namespace kvsieve::gpu
