// Sorts a row's picks by position. Each rank's are in order already, so runs of ranks are merged pair by pair.
#pragma once

#include "base/portability.h"
#include "cuda/team.cuh"
#include "distributed/gpu/storage.cuh"

namespace kvsieve::gpu {

// One of a thread's picks. Those past the row's last have a negative rank.
struct OwnPick {
  int rank;
  int position;
  int place;  // in the list
};

// Merges each run of `width` ranks with its neighbour: a pick moves by the number of the neighbour's that it passes.
// The list holds the positions at their places, before and after. Places stay in range whatever the positions are.
template <int kOwn>
__device__ __forceinline__ void merge_neighbours(CandidateStorage<kOwn>& storage, int num_ranks, int width,
                                                 OwnPick (&picks)[kOwn]) {
  int* positions = storage.template list<int>();
  const auto first_of = [&](int rank) { return storage.picks_before[lesser(rank, num_ranks)]; };

  int lower_end[kOwn];  // of the neighbour's picks that are known to lie lower
  int end[kOwn];
  int longest = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int run = greater(picks[i].rank, 0) & -width;
    lower_end[i] = first_of(run ^ width);
    end[i] = picks[i].rank >= 0 ? first_of((run ^ width) + width) : lower_end[i];
    longest = greater(longest, end[i] - lower_end[i]);
    picks[i].place -= first_of(run | width);  // where the pair's second run starts
  }

#pragma unroll 1
  for (int step = 1 << (31 - __clz(__reduce_max_sync(Warp::kAll, longest) | 1)); step > 0; step >>= 1) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int probe = lower_end[i] + step;
      const int rival = probe <= end[i] ? positions[probe - 1] : INT32_MAX;
      if (rival < picks[i].position) lower_end[i] = probe;
    }
  }

  Team::sync();  // the old places are read
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    picks[i].place += lower_end[i];
    if (picks[i].rank >= 0) positions[picks[i].place] = picks[i].position;
  }
  Team::sync();  // the new ones are written
}

}  // namespace kvsieve::gpu
