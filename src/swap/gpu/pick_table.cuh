// A hash table in shared memory, from a picked position to its first pick and the lowest entry that holds it. Both are
// minima, so what it answers does not depend on the order in which threads arrive.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

// The team must sync between clear(), insert(), offer() and the reads. A cell has no key of its own: that is the
// position of the pick that it names, in the caller's array `picks`.
class PickTable {
 public:
  static constexpr int kNoEntry = 0xffff;

  __device__ void clear() {
    for (int i = Team::thread(); i < kPaddedCells / 4; i += Team::kThreads) {
      reinterpret_cast<uint4*>(cells_)[i] = {kFree, kFree, kFree, kFree};
    }
  }

  // Returns the cell of the pick's position.
  __device__ int insert(const int* picks, int pick) {
    const int position = picks[pick];
    const std::uint32_t claim = static_cast<std::uint32_t>(pick) << 16 | kNoEntry;
    for (Probe probe(position);; probe.advance()) {
      const std::uint32_t owner = atomicCAS(&cells_[probe.cell], kFree, claim);
      if (owner == kFree) return probe.cell;
      if (picks[owner >> 16] != position) continue;
      atomicMin(&cells_[probe.cell], claim);
      return probe.cell;
    }
  }

  // Notes that an entry holds a position, if that is picked.
  __device__ void offer(const int* picks, int position, int entry) {
    for (Probe probe(position);; probe.advance()) {
      const std::uint32_t owner = cells_[probe.cell];  // other offers change its low half alone
      if (owner == kFree) return;
      if (picks[owner >> 16] != position) continue;
      atomicMin(&cells_[probe.cell], (owner & 0xffff0000U) | static_cast<std::uint32_t>(entry));
      return;
    }
  }

  __device__ int first_pick(int cell) const { return static_cast<int>(cells_[cell] >> 16); }
  __device__ int entry(int cell) const { return static_cast<int>(cells_[cell] & kNoEntry); }

 private:
  // A prime, so that a probe of any step visits every cell, and above kMaxK, so that it meets a free one.
  static constexpr int kCells = 8923;
  static constexpr int kPaddedCells = round_up(kCells, 4);
  static constexpr int kStepBits = 13;
  static constexpr std::uint32_t kFree = 0xffffffffU;
  static_assert(kCells > kMaxK && kCells > 1 << kStepBits);

  // Double hashing, which stays short in a table that is nearly full.
  struct Probe {
    int cell;
    int step;

    __device__ explicit Probe(int position) {
      const auto bits = static_cast<std::uint32_t>(position);
      cell = static_cast<int>(__umulhi(bits * 0x9e3779b1U, kCells));
      step = 1 + static_cast<int>(bits * 0x85ebca6bU >> (32 - kStepBits));
    }

    __device__ void advance() { cell += cell + step < kCells ? step : step - kCells; }
  };

  alignas(16) std::uint32_t cells_[kPaddedCells];
};

}  // namespace kvsieve::gpu
