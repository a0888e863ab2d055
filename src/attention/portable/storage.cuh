// What the warps of a block share. Four warps are a squad, which has 16 queries, and two squads share a ring of keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/dense_schedule.cuh"
#include "attention/gpu/sparse_schedule.cuh"
#include "attention/gpu/token_rows.cuh"
#include "cuda/ptx/memory_barrier.cuh"
#include "cuda/team.cuh"
#include "formats/token_formats.h"

namespace kvsieve::portable {

using gpu::Warp;

inline constexpr int kSquadWarps = 4;
inline constexpr int kSquadQueries = 16;
inline constexpr int kStageKeys = 16;

template <class Format>
using Tile = gpu::TokenRows<Format, kStageKeys>;

struct Stage {
  ptx::MemoryBarrier landed;
  alignas(4) std::uint8_t seen[kSquadWarps];  // a bit for each of the four keys that a warp loads

  // By one thread. Each loading thread arrives after its copies, and each loading warp once more.
  __device__ void init() { landed.init(kSquadWarps * (Warp::kThreads + 1)); }

  // Once it has landed: a bit for each key.
  __device__ unsigned seen_keys() const {
    const std::uint32_t bytes = *reinterpret_cast<const std::uint32_t*>(seen);
    return ptx::permute(bytes | bytes >> 4, 0, 0x4420);
  }
};

template <class Format, class Launch>
struct Storage {
  static constexpr int kSquads = 2;
  static constexpr int kWarps = kSquads * kSquadWarps;
  static constexpr int kThreads = kWarps * Warp::kThreads;
  static constexpr int kTileQueries = kSquads * kSquadQueries;
  static constexpr int kTileKeys = 2 * kStageKeys;                                // what the schedules count in
  static constexpr int kMinRingBytes = (gpu::kIsDense<Launch> ? 50 : 46) * 1024;  // the dense schedule borrows the ring
  static constexpr int kStages = ceil_div<int>(kMinRingBytes, sizeof(Tile<Format>));

  Tile<Format> keys[kStages];
  union {
    Tile<QueryOf<Format>> queries[kSquads];
    float4 logits[2][kWarps][2][Warp::kThreads];  // each warp's part, for stages in turn
  };
  Stage stages[kStages];
  gpu::WorkItem items[2];  // in turn
  std::conditional_t<gpu::kIsDense<Launch>, gpu::DenseSchedule<kTileQueries, kTileKeys>,
                     gpu::SparseSchedule<Launch, kTileQueries, kTileKeys, false>>
      schedule;
};

}  // namespace kvsieve::portable
