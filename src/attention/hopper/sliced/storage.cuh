// What the warps of a block share. The loader fills a ring with tokens as the cache holds them. Each of eight workers
// widens its segment of a tile's values once, and keeps it in registers for both products. Between the two, the weigher
// adds up the workers' logits and turns them into weights, while they go on with the next tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/hopper/join.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "formats/tokens/v41.h"

namespace kvsieve::hopper::sliced {

inline constexpr int kKeys = 32;  // of a tile, which are all of one cache

// The named barrier at which the workers wait for the weigher's shares, and for each other's chunks.
inline constexpr int kJoinBarrier = 1;
inline constexpr int kJoinThreads = kWorkers * Warp::kThreads + kWarpgroupThreads;

// A tile has a token's scales after its codes.
using Fp4Record = V41Fp4NewToken;
using Fp8Record = V41NewToken;

// Two of the loader's warps fill a stage. Each barrier has one phase for each use of it.
struct alignas(128) Stage {
  static constexpr int kLoadingWarps = 2;
  static constexpr int kWarpKeys = kKeys / kLoadingWarps;

  std::uint8_t records[kKeys * Fp8Record::kBytes];
  unsigned seen;  // a bit for each key; the others are zeros
  ptx::MemoryBarrier landed;
  ptx::WarpBarrier read;
};

// What passes between the workers and the weigher in a turn. Each tile that has keys takes a turn, and so does the end
// of an item. The rows' padding spreads them over the banks.
template <int kHeads>
struct alignas(16) Exchange {
  struct alignas(8) Contents {
    unsigned seen;  // 0 at the end of an item
    float unit;     // of the tile's widened values
  };

  float logits[kWorkers][kHeads][kKeys + 8];
  std::uint32_t weights[kHeads][kKeys / 2 + 4];
  float factors[kHeads];  // for the sums so far
  Contents contents;
  alignas(4) bool rescales[kWarpgroupWarps];  // whether the factors of that warp of the weigher matter
  ptx::WarpBarrier multiplied;
  ptx::WarpBarrier weighed;
};

// Counts the turns, of which two are under way.
class Turn {
 public:
  __device__ int place() const { return count_ % 2; }
  __device__ int parity() const { return count_ / 2 % 2; }
  __device__ Turn before(int turns) const { return Turn(count_ - turns); }
  __device__ void advance() { ++count_; }

  __device__ explicit Turn(unsigned count = 0) : count_(count) {}

 private:
  unsigned count_;
};

template <int kHeads>
struct Storage {
  static constexpr int kThreads = kWorkers * Warp::kThreads + 2 * kWarpgroupThreads;
  static constexpr int kTileQueries = kHeads;
  static constexpr int kTileKeys = kKeys;
  static constexpr int kOctets = kHeads / 8;
  static constexpr int kStages = 8;
  static constexpr bool kJoins = kHeads <= gpu::kMostJoinedHeads;

  using Cursor = ptx::RingCursor<kStages>;
  struct NoJoin {};

  Stage stages[kStages];
  Exchange<kHeads> exchanges[2];
  uint4 zeros;  // the weights of no tile
  std::conditional_t<kJoins, JoinStorage<kHeads>, NoJoin> join;

  // By one thread of each warp.
  __device__ void init(int warp, int block, Divisor blocks) {
    if (warp < kStages) {
      stages[warp].landed.init(Stage::kLoadingWarps * (Warp::kThreads + 1));
      stages[warp].read.init(kWorkers);
    } else if (warp < kStages + 2) {
      exchanges[warp - kStages].multiplied.init(kWorkers);
      exchanges[warp - kStages].weighed.init(kWarpgroupWarps);
    } else if (warp == kStages + 2) {
      zeros = {};
    } else if constexpr (kJoins) {
      if (warp == kStages + 3 && blocks > 1) join.init(block, blocks);
    }
  }
};

}  // namespace kvsieve::hopper::sliced
