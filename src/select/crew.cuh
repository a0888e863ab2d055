// The threads that select a row together: the team, or a half or a quarter of it.
#pragma once

#include "base/portability.h"
#include "cuda/ptx/selection.cuh"
#include "cuda/team.cuh"
#include "select/sizes.h"

namespace kvsieve::gpu {

// The team is 1 << shift crews. That is no template parameter, so that a kernel has one copy of their code.
class Crew {
 public:
  static constexpr int kMaxShift = 2;

  // By whole warps.
  __device__ explicit Crew(int shift = 0) : shift_(shift), team_warp_(Warp::uniform_index()) {}

  __device__ int count() const { return 1 << shift_; }
  __device__ int index() const { return shift_ == 0 ? 0 : team_warp_ << shift_ >> 4; }
  __device__ int warps() const { return Team::kWarps >> shift_; }
  __device__ int threads() const { return Team::kThreads >> shift_; }
  __device__ int warp() const { return team_warp_ & (warps() - 1); }
  __device__ int thread() const { return Team::thread() & (threads() - 1); }

  // The crews share out a team's histogram, of which each thread has four bins.
  __device__ int bins() const { return kNumBins >> shift_; }

  __device__ void sync() const { ptx::named_barrier_of(shift_ == 0 ? 1 : kFirstBarrier + index(), threads()); }

 private:
  static constexpr int kFirstBarrier = 4;  // after JointSelect's and SelectPlan's
  static_assert(Team::kWarps == 1 << 4 && kNumBins == 4 * Team::kThreads);

  int shift_;
  int team_warp_;
};

}  // namespace kvsieve::gpu
