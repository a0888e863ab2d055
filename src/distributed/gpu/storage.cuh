// The shared memory of a block that merges one row's candidates.
#pragma once

#include <cstdint>

#include "cuda/team.cuh"
#include "kvsieve/distributed.h"
#include "select/team_select.cuh"

namespace kvsieve::gpu {

// Thread t looks after picks t, t + 512 and so on: kOwn of them. The list follows, as long as the launch makes it.
template <int kOwn>
struct alignas(16) CandidateStorage {
  static constexpr int kMaxPicks = kOwn * Team::kThreads;

  SelectStorage select;
  Team::ScanStorage scan;
  int keys_before[kMaxRanks];        // the sum of the lower ranks' lengths
  int picks_before[kMaxRanks + 1];   // the number of the lower ranks' picks
  int picked[kMaxPicks];             // the best candidates so far, ascending
  std::uint16_t entries[kMaxPicks];  // the latest selection, as places in the list

  __device__ static int own_pick(int i) { return i * Team::kThreads + Team::thread(); }

  // Scores while the team selects, and then the picks' positions. It holds at least k.
  template <class T>
  __device__ T* list() {
    return reinterpret_cast<T*>(this + 1);
  }
};

}  // namespace kvsieve::gpu
