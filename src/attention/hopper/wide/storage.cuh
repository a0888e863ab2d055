// What the three warpgroups of a block share. One turns queries and keys into weights, and each of the others loads
// and sums half of the values.
//
// An item's tiles of keys go round three stages, the last of which first serves its queries. A tile's weights replace
// its rope values.
#pragma once

#include <cstdint>

#include "attention/gpu/dense_schedule.cuh"
#include "attention/gpu/sparse_schedule.cuh"
#include "attention/hopper/key_feed.cuh"
#include "attention/hopper/tile.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace kvsieve::hopper::wide {

struct Storage {
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kTileQueries = 64;
  static constexpr int kTileKeys = Tile::kRows;
  static constexpr int kStages = 3;
  static constexpr int kSharedSteps = 5;  // the last of the queries' 36, for which there are no registers

  // Named barriers.
  static constexpr int kWeigherBarrier = 1;
  static constexpr int kFirstHalfBarrier = 2;
  static constexpr int kSecondHalfBarriers = 5;  // one for each stage
  static constexpr int kHandoverBarriers = 3;    // one for each half

  // Each barrier has one phase for each use of its stage.
  struct Stage {
    ptx::MemoryBarrier landed[2];   // each half; the second has the rope values and `seen`
    ptx::WarpBarrier weighed;       // the weights and factors are written
    ptx::WarpBarrier summers_turn;  // the next tile's logits are under way, or there is none
    SeenKeys seen;
    float2 factors[kTileQueries / 2];  // for each four lanes
  };

  Tile tiles[kStages];
  union {
    PackedStep query_steps[kSharedSteps];
    float2 scales[kTileQueries / 2];  // after the last tile
  };
  Stage stages[kStages];
  gpu::WorkItem items[2];  // in turn
  union {
    gpu::DenseSchedule<kTileQueries, kTileKeys> dense_schedule;
    gpu::SparseSchedule<kTileQueries, kTileKeys, true> sparse_schedule;
  };

  __device__ auto& schedule(const gpu::AttentionLaunch&) { return dense_schedule; }
  __device__ auto& schedule(const gpu::SparseLaunch&) { return sparse_schedule; }

  // By one thread.
  __device__ void init() {
    for (Stage& stage : stages) {
      for (ptx::MemoryBarrier& half : stage.landed) half.init(KeyRows::kArrivals);
      stage.weighed.init(kWarpgroupWarps);
      stage.summers_turn.init(1);
    }
  }

  // The weigher says that the last stage is free for keys, if the item has enough, and then that the scales are
  // written. racecheck does not see that arriving at a named barrier releases them, so for it the weigher waits there.
  __device__ static void hand_over() {
    for (const int half : {0, 1})
      ptx::kForSanitizer ? take_over(half) : ptx::named_arrive_at<2 * kWarpgroupThreads>(kHandoverBarriers + half);
  }
  __device__ static void take_over(int half) { ptx::named_barrier_at<2 * kWarpgroupThreads>(kHandoverBarriers + half); }

  // By the whole block, once the next item is written. Returns whether there is one.
  __device__ bool begin_item(int turn) {
    ptx::named_barrier<0, kThreads>();
    return gpu::Warp::from_lane(items[turn].num_queries, 0) > 0;
  }
};

static_assert(sizeof(Storage) <= 227 * 1024);

// A stage, and the phase that each stage is in.
class StageCursor {
 public:
  __device__ int index() const { return index_; }
  __device__ int phase() const { return phases_ >> index_ & 1; }
  __device__ int previous() const { return index_ == 0 ? Storage::kStages - 1 : index_ - 1; }

  __device__ void rewind() { index_ = 0; }
  __device__ void end_phase() { phases_ ^= 1 << index_; }
  __device__ void advance() { index_ = index_ == Storage::kStages - 1 ? 0 : index_ + 1; }

 private:
  int index_ = 0;
  int phases_ = 0;
};

}  // namespace kvsieve::hopper::wide
