// What the warps of a block share. A loader warpgroup fills a ring with the keys of one piece of a row, and eight
// workers take each tile through three steps together: logits, weights and sums. The blocks of a cluster have the row's
// pieces, and join them in each other's shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/token_rows.cuh"
#include "attention/hopper/join.cuh"
#include "attention/hopper/key_feed.cuh"
#include "attention/hopper/tile.cuh"
#include "cuda/ptx/sm90.cuh"

namespace kvsieve::hopper::clustered {

// A lane's part of a product with keys or values as its 16 rows. It has rows l / 4 and 8 further on, and of each eight
// heads the two from 2 (l % 4) on.
template <int kOctets>
struct Product {
  float values[kOctets][4];

  // The second operand, from 32 bytes of each head's row.
  template <class Row>
  __device__ static uint4 load_heads(const Row* rows, int byte) {
    const Row& row = rows[Warp::lane() / 16 % kOctets * 8 + Warp::lane() % 8];
    return ptx::load_matrices(reinterpret_cast<const std::uint8_t*>(row) + byte + Warp::lane() / 8 % 2 * 16);
  }

  template <class Operand>
  __device__ void add(uint4 rows, uint4 heads) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet)
      gpu::add_product<Operand>(values[octet], rows, octet == 0 ? uint2{heads.x, heads.y} : uint2{heads.z, heads.w});
  }

  // Calls visit(octet, value, number) with the number of each value's head.
  template <class Visit>
  __device__ void for_each(const float* of_heads, Visit visit) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float2 pair = *reinterpret_cast<const float2*>(of_heads + own_head(octet, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(octet, i, i % 2 == 0 ? pair.x : pair.y);
    }
  }
};

template <class QueryHalf, class TokenType, int kHeads>
struct Storage {
  using Half = QueryHalf;
  using Format = TokenType;
  static constexpr int kThreads = kWorkers * Warp::kThreads + kWarpgroupThreads;
  static constexpr int kTileQueries = kHeads;
  static constexpr int kTileKeys = Tile::kRows;
  static constexpr int kOctets = kHeads / 8;
  static constexpr int kStages = Format::kIsPacked ? 4 : 2;
  static constexpr int kSegmentsPerScale = Format::kIsPacked ? Format::kValuesPerScale / kPanelValues : kWorkers;
  static constexpr int kScaleBlocks = kWorkers / kSegmentsPerScale;

  using Keys = std::conditional_t<Format::kIsPacked, gpu::TokenRows<Format, kTileKeys>, Tile>;
  using Cursor = ptx::RingCursor<kStages>;
  using Sums = Product<kOctets>[kPanelValues / 16];

  // The padding of both spreads eight heads over the banks.
  struct Steps {
    float logits[2][kHeads][kTileKeys + 4];  // over each half of the values
    std::uint32_t weights[kScaleBlocks][kHeads][kTileKeys / 2 + 4];
  };

  struct Stage {
    SeenKeys seen;
    ptx::MemoryBarrier landed;
    ptx::WarpBarrier read;
  };

  Keys tiles[kStages];
  union {
    gpu::TokenRows<HalfToken, kHeads> queries;
    Steps steps;
  };
  JoinStorage<kHeads> join;
  float query_units[kScaleBlocks][kHeads];
  float factors[kScaleBlocks][kHeads];  // for the sums so far
  float units[kScaleBlocks][kHeads];    // of the sums
  Stage stages[kStages];

  __device__ static constexpr bool is_plain(int segment) {
    return !Format::kIsPacked || (Format::kEndsPlain && segment == kWorkers - 1);
  }

  // By one thread.
  __device__ void init(int block, Divisor blocks) {
    for (Stage& stage : stages) {
      stage.landed.init(KeyRows::kArrivals);
      stage.read.init(kWorkers);
    }
    join.init(block, blocks);
  }
};

// The first operand of a product over 16 keys' 16-bit values, from value `first` of a token on.
template <bool kTransposed>
__device__ __forceinline__ uint4 plain_square(Tile& tile, int first_key, int first) {
  return ptx::load_matrices<kTransposed>(tile.square(first_key, static_cast<unsigned>(first) / 16));
}

template <bool kTransposed, class Format>
__device__ __forceinline__ uint4 plain_square(gpu::TokenRows<Format, Tile::kRows>& tile, int first_key, int first) {
  return tile.template square<kTransposed>(Format::kPlainByte + 2 * (first - Format::kCodes), first_key);
}

}  // namespace kvsieve::hopper::clustered
