// The two sides of a scoring product: a tile's keys are its 64 rows, and the heads of up to four query rows its
// columns.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/gpu/query.cuh"
#include "indexer/hopper/key_pipeline.cuh"

namespace kvsieve::hopper {

// Four lanes hold parts of two keys' products. Even lanes answer for the first key and odd lanes for the second.
__device__ __forceinline__ int first_key_of_lane() {
  return threadIdx.x % kWarpgroupThreads / 32 * 16 + Warp::lane() / 4;
}
__device__ __forceinline__ int own_key() { return first_key_of_lane() + Warp::lane() % 2 * 8; }

// What a lane keeps in registers to read a KeyPipeline in a hot loop.
template <class Keys>
struct HeldKeys {
  HeldOperand first_values;
  typename Keys::KeyView own;

  __device__ HeldKeys(const Keys& keys, int key)
      : first_values(SharedOperand(keys.values({}))), own(keys.template view<true>(key)) {}

  __device__ HeldOperand values(typename Keys::Cursor cursor) const {
    return first_values.template shifted<Keys::kTileBytes>(cursor.stage);
  }
};

// A tile of FP4 for one warpgroup, with the largest scale of each of the lane's two keys.
struct UnpackedKeys {
  RegisterOperand values;
  int tops[2];

  __device__ int own_top() const { return Warp::lane() % 2 == 0 ? tops[0] : tops[1]; }
};

// A dot product allows any order of its terms if both sides use it, so each of the four lanes that share two keys
// unpacks one of their scale blocks.
template <class Keys>
class Fp4Reader {
 public:
  __device__ explicit Fp4Reader(const Keys& keys)
      : keys_(keys),
        first_key_(keys.template view<true>(first_key_of_lane())),
        first_byte_(Warp::held(first_key_of_lane() * 64 + Warp::lane() % 4 * 16)),
        selector_(Warp::held(gpu::Fp4Scales::selector_of(Warp::lane() % 4))) {}

  // By whole warps.
  __device__ UnpackedKeys unpack(typename Keys::Cursor cursor) const {
    const gpu::Fp4Scales first_scales(__float_as_uint(first_key_.scale(cursor)));
    const gpu::Fp4Scales second_scales(__float_as_uint(first_key_.scale(cursor, 8)));
    const auto* codes = reinterpret_cast<const uint4*>(keys_.values(cursor) + first_byte_);
    const uint4 first = codes[0];
    const uint4 second = codes[4 * 8];

    const gpu::E2m1Table first_table = tables_.at(first_scales.gap(selector_));
    const gpu::E2m1Table second_table = tables_.at(second_scales.gap(selector_));
    const auto step = [&](std::uint32_t first_word, std::uint32_t second_word) {
      const uint2 a = first_table.unpack(first_word);
      const uint2 b = second_table.unpack(second_word);
      return uint4{a.x, b.x, a.y, b.y};
    };
    return {{{step(first.x, second.x), step(first.y, second.y), step(first.z, second.z), step(first.w, second.w)}},
            {first_scales.top(), second_scales.top()}};
  }

 private:
  const Keys& keys_;
  typename Keys::KeyView first_key_;
  int first_byte_;
  std::uint32_t selector_;
  gpu::Fp4Tables tables_;
};

// x + |x| is twice max(x, 0), and runs in another pipe. FP8 is fastest with every other head in each. Unpacking FP4
// keeps the pipe busy that finds maxima.
template <class Format>
__device__ constexpr bool is_doubled(int column) {
  return Format::kHasNibbles || column % 2 == 0;
}

// One, two or four query rows of kHeads padded heads each, in shared memory. The four lanes that share a key are
// divided among the rows, and each gets products of its own row alone.
template <class Format, int kHeads, int kRows>
class QueryOperand {
 public:
  static constexpr int kColumns = kRows * kHeads;
  static constexpr int kChunksPerHead = Format::kDim / 16;
  static_assert(Format::kDim == 128, "a head is one row of the 128-byte swizzle, and four wgmma steps");

  // By threads 0 .. kThreads - 1, which must sync before the operand is used. row_at(i) is the i-th row.
  template <int kThreads, class RowAt>
  __device__ void load(const PagedParams& params, RowAt row_at, unsigned thread) {
    constexpr int kColumnsPerPass = kThreads / kChunksPerHead;
    constexpr int kPasses = ceil_div(kColumns, kColumnsPerPass);
    const auto row_of = [&](unsigned column) { return row_at(column % 8 * kRows / 8); };
    const int first_column = thread / kChunksPerHead;
    const int chunk = thread % kChunksPerHead;

    uint4 chunks[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int column = first_column + i * kColumnsPerPass;
      chunks[i] = gpu::load_query_chunk(params, Format::kHasNibbles, row_of(first_column), head_of(column), chunk);
    }
    const float weight =
        thread < kColumns ? gpu::load_query_weight(params, Format::kHasNibbles, row_of(thread), head_of(thread)) : 0;

#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (first_column < kColumns) store(first_column + i * kColumnsPerPass, chunk, chunks[i]);
    }
    if (thread < kColumns) weights_[weight_index(thread)] = is_doubled<Format>(thread) ? 0.5F * weight : weight;
    ptx::fence_async_proxy();  // the tensor cores read the query next
  }

  __device__ SharedOperand columns_from(int column) const { return SharedOperand(values_ + column * Format::kDim); }

  // The weights of the given one of the four lanes, among the 16 columns from `column` on.
  __device__ float4 weights(int column, int lane = Warp::lane() % 4) const {
    return reinterpret_cast<const float4*>(weights_ + column)[lane];
  }

 private:
  // A lane has the heads that kRows neighbouring lanes have with one row.
  __device__ static int head_of(unsigned column) {
    const unsigned strand = column / 2 * kRows % 4 + column / 8 % kRows;
    return column / (8 * kRows) * 8 + 2 * strand + column % 2;
  }

  // Puts the weights of a lane's next four columns side by side. Neighbours swap, so that a weight and its product are
  // in different register banks.
  __device__ static int weight_index(int column) {
    return ((column & ~14) | (column & 6) << 1 | (column & 8) >> 2) ^ 1;
  }

  __device__ void store(int column, int chunk, uint4 words) {
    if constexpr (Format::kHasNibbles) {
      // In the order that Fp4Reader gives the keys' values.
      int byte = chunk % 2 * 64 + chunk / 2 * 4;
      for (const std::uint32_t word : {words.x, words.y, words.z, words.w}) {
        *reinterpret_cast<std::uint32_t*>(values_ + swizzled_offset(column, byte)) = word;
        byte += 16;
      }
    } else {
      *reinterpret_cast<uint4*>(values_ + swizzled_offset(column, 16 * chunk)) = words;
    }
  }

  alignas(kOperandAlignment) std::uint8_t values_[kColumns * Format::kDim];
  alignas(16) float weights_[kColumns];
};

// The weighted sum over a query row's heads. Its order is part of the contract: it must not depend on where the key or
// the row is. Each of four strands adds every fourth pair of heads, and the strands are then added in pairs.
template <class Format, int kRows>
class HeadSum {
 public:
  // The lane's products and weights for the 16 columns of a QueryOperand from `column` on.
  __device__ void add(int column, const float* dots, float4 weights) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weight = i & 4 ? (i & 1 ? weights.z : weights.w) : (i & 1 ? weights.x : weights.y);
      float& sum = strands_[i / 2 % 2][(column / 8 + i / 4) % kRows];
      sum = fmaf(is_doubled<Format>(i) ? dots[i] + fabsf(dots[i]) : ptx::relu(dots[i]), weight, sum);
    }
  }

  // This lane's part for each of its two keys. With four rows, that is the whole sum.
  __device__ float2 parts() const { return {part(strands_[0]), part(strands_[1])}; }

  // For own_key(), and the row whose products this lane has.
  __device__ static float total(float2 parts)
    requires(kRows < 4)
  {
    const float sum = Warp::fold(parts.x, parts.y, 1);
    return kRows == 1 ? sum + __shfl_xor_sync(Warp::kAll, sum, 2) : sum;
  }

 private:
  __device__ static float part(const float (&strands)[kRows]) {
    if constexpr (kRows == 1) return strands[0];
    if constexpr (kRows == 2) return strands[0] + strands[1];
    if constexpr (kRows == 4) return (strands[0] + strands[1]) + (strands[2] + strands[3]);
  }

  float strands_[2][kRows] = {};  // by key
};

}  // namespace kvsieve::hopper
