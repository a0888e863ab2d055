// Compares a line's Sample with the host's token. Each step starts the loads that the next one needs, so that the
// planner's own steps in between hide the trip to host memory.
#pragma once

#include "base/faults.h"
#include "cuda/team.cuh"
#include "swap/params.h"

namespace kvsieve::gpu {

// Every step is called by the whole team, and the last warp does the work.
class LineProbe {
 public:
  struct Storage {
    Sample of_warp[Team::kWarps];
  };

  __device__ LineProbe(const PlanParams& params, Storage& storage) : params_(params), storage_(storage) {}

  // The team must sync before the next step.
  __device__ void collect(Sample own) const {
    const Sample best = latest(own);
    if (Warp::lane() == 0) storage_.of_warp[Warp::index()] = best;
  }

  __device__ void look_up(int line) {
    if (!Team::is_last_warp()) return;
    const Sample sample = latest(storage_.of_warp[Warp::lane() % Team::kWarps]);
    position_ = sample.position;
    if (position_ < 0) return;
    slot_ = params_.buffer_slots[line][sample.entry];
    host_page_ = params_.host_page(true, line, position_);
  }

  __device__ void load() {
    static_assert(Sample::kMostBytes == Warp::kThreads * sizeof(uint4));
    if (position_ < 0) return;
    const int source = params_.host_slot(host_page_, position_);
    if (!params_.is_slot(slot_) || source < 0 || Warp::lane() * 16 >= params_.caches.value_bytes) return;
    held_ = __ldcg(reinterpret_cast<const uint4*>(params_.caches.to.values_of(slot_)) + Warp::lane());
    wanted_ = __ldcg(reinterpret_cast<const uint4*>(params_.caches.from.values_of(source)) + Warp::lane());
  }

  __device__ void compare(int row) const {
    if (held_.x == wanted_.x && held_.y == wanted_.y && held_.z == wanted_.z && held_.w == wanted_.w) return;
    Fault(FaultKind::kStaleSwapLine, row, position_).report(params_.fault_address);
  }

 private:
  __device__ static Sample latest(Sample own) {
    const int position = __reduce_max_sync(Warp::kAll, own.position);
    return {position, __reduce_max_sync(Warp::kAll, own.position == position ? own.entry : -1)};
  }

  const PlanParams& params_;
  Storage& storage_;
  int position_ = -1;
  int slot_ = -1;
  RawIndex host_page_;
  uint4 held_{};
  uint4 wanted_{};
};

}  // namespace kvsieve::gpu
