// What the warps of a block share. Four warps are a group, which has 16 queries. One or two groups are a crew, which
// has a ring of keys. A block's crews have the same queries, and take its tiles of keys in turn.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/dense_schedule.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gpu/sparse_schedule.cuh"
#include "common/memory_barrier.cuh"
#include "common/team.cuh"
#include "common/token_formats.h"

namespace kvsieve::narrow {

using gpu::Warp;

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupQueries = 16;
inline constexpr int kTileKeys = 16;

// 16 tokens or queries. Each has its values and then the rest, as they are in global memory.
template <TokenFormat kFormat>
struct alignas(16) Tile {
  static constexpr bool kIsFp8 = kFormat != TokenFormat::kHalves;
  static constexpr bool kIsV4 = kFormat == TokenFormat::kV4;
  static constexpr int kValueBytes = kIsV4 ? V4Token::kValueBytes : (kIsFp8 ? kLatentDim : 2 * kLatentDim);
  static constexpr int kRestBytes =
      kIsV4 ? V4Token::kScaleBytes : (kIsFp8 ? V32Token::kBytes - kLatentDim : 2 * kRopeDim);

  // An odd multiple of 16 puts the same chunk of eight rows in different banks.
  static constexpr int kRowBytes = round_up(kValueBytes + kRestBytes, 16) | 16;

  std::uint8_t rows[kTileKeys][kRowBytes];

  // Four matrices over all rows and the 32 bytes from `byte` on. They go down and then across.
  template <bool kTransposed = false>
  __device__ uint4 square(int byte) const {
    return ptx::load_matrices<kTransposed>(rows[Warp::lane() % 16] + Warp::lane() / 16 * 16 + byte);
  }
};

using QueryTile = Tile<TokenFormat::kHalves>;

// Shape: kCrews, kGroups in each, kBlocksPerSm within kSmBytes, kMaxRounds for sparse_pieces, and kInBulk, which loads
// with the copy engine of sm_90.
template <class Shape, TokenFormat kFormat, class Launch>
struct Storage : Shape {
  using Shape::kCrews;
  using Shape::kGroups;
  static constexpr int kCrewWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = kCrews * kCrewWarps * Warp::kThreads;
  static constexpr int kTileQueries = kGroups * kGroupQueries;
  static constexpr int kCutKeys = kCrews * kTileKeys > 32 ? kCrews * kTileKeys : 32;
  static constexpr int kStages = kFormat == TokenFormat::kHalves ? 3 : 5;

  struct Stage {
    ptx::MemoryBarrier landed;
    alignas(4) std::uint8_t seen[kGroupWarps];  // a bit for each of the four keys that a warp loads
  };

  union Memory {
    struct {
      Tile<kFormat> keys[kCrews][kStages];
      union {
        QueryTile queries[kGroups];
        float4 logits[2][kCrews * kCrewWarps][2][Warp::kThreads];  // each warp's part, for tiles in turn
      };
    };
    float results[kCrews][kTileQueries][kLatentDim + 8];
  };

  Memory memory;
  Stage stages[kCrews][kStages];
  gpu::OnlineSoftmax::Total totals[kCrews][kTileQueries];
  gpu::WorkItem items[2];  // in turn
  std::conditional_t<gpu::kIsDense<Launch>, gpu::DenseSchedule<kTileQueries, kCutKeys>,
                     gpu::SparseSchedule<kTileQueries, kTileKeys, false>>
      schedule;
};

}  // namespace kvsieve::narrow
