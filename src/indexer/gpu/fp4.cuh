// FP4 on FP8 tensor cores. An E2M1 value times a power of two from 2^-5 to 2^6 is exact in E4M3, so a key or a head is
// unpacked with its scales taken relative to the largest, which becomes one factor for all its values.
//
// What this cannot express becomes NaN, and a score that is not finite is computed again by a slow, exact route.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/team.cuh"
#include "indexer/gpu/weights.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// Turns E2M1 codes into bytes: the magnitude from a table, and the sign in the top bit.
struct E2m1Table {
  std::uint32_t low;   // for codes 0 to 3
  std::uint32_t high;  // for codes 4 to 7

  // The eight values of a word, in order.
  __device__ uint2 unpack(std::uint32_t word) const {
    constexpr std::uint32_t kSigns = 0x80808080U;
    const std::uint32_t magnitudes = word & 0x77777777U;
    const std::uint32_t shifted = word << 4;
    return {ptx::permute(low, high, magnitudes) | (ptx::permute(shifted, word, 0x5140) & kSigns),
            ptx::permute(low, high, magnitudes >> 16) | (ptx::permute(shifted, word, 0x7362) & kSigns)};
  }
};

// The four UE8M0 scales of a key or a head.
class Fp4Scales {
 public:
  static constexpr std::uint32_t kOnes = 0x7f7f7f7fU;
  static constexpr int kMaxGap = 11;

  __device__ explicit Fp4Scales(std::uint32_t bytes)
      : bytes_(bytes), top_(static_cast<int>(max(max(bytes, bytes << 8), max(bytes << 16, bytes << 24)) >> 24)) {}

  __device__ static std::uint32_t selector_of(int scale_block) { return 0x4440 + scale_block; }

  // How many powers of two the selected scale block lies below the largest.
  __device__ int gap(std::uint32_t selector) const {
    return top_ - static_cast<int>(ptx::permute(bytes_, 0, selector));
  }

  // Gives a scale block's values in E4M3, divided by factor(). Zeros stay zeros, however small their scale.
  __device__ E2m1Table table(int scale_block) const { return table_at(gap(selector_of(scale_block))); }

  __device__ static E2m1Table table_at(int gap) {
    if (gap > kMaxGap) return {0x7f7f7f00U, 0x7f7f7f7fU};
    const int shift = kMaxShift - gap;
    return {0x3c383000U + shift * 0x08080800U, 0x4c484440U + shift * 0x08080808U};
  }

  __device__ int top() const { return top_; }
  __device__ float factor() const { return factor(top_); }

  __device__ static float factor(int top) {
    const bool is_moderate = static_cast<unsigned>(top - 127 + kMaxExponent) <= 2 * kMaxExponent;
    return is_moderate ? __int_as_float((top - kMaxShift) << 23) : NAN;
  }

 private:
  static constexpr int kMaxShift = 6;
  static constexpr int kMaxExponent = 32;  // keeps a weight times a factor far from the ends of float32

  std::uint32_t bytes_;
  int top_;
};

// The tables for all gaps, one in each lane of a warp. Fetching one takes fewer instructions than making it.
class Fp4Tables {
 public:
  __device__ Fp4Tables() {
    const E2m1Table table = Fp4Scales::table_at(Warp::lane());
    own_ = {Warp::held(table.low), Warp::held(table.high)};
  }

  // By the whole warp.
  __device__ E2m1Table at(int gap) const {
    const int lane = min(gap, Fp4Scales::kMaxGap + 1);
    return {Warp::from_lane(own_.low, lane), Warp::from_lane(own_.high, lane)};
  }

 private:
  E2m1Table own_;
};

// Heads past the last have scales of one.
__device__ __forceinline__ std::uint32_t load_query_scales(const PagedParams& params, int row, int head) {
  if (head >= params.num_heads) return Fp4Scales::kOnes;
  return params.q_scales[row * params.q_scales_row_stride + head * params.q_scales_head_stride];
}

// By a whole warp, from integer products and float64 sums.
__device__ inline float exact_fp4_score(const PagedParams& params, int row, int slot) {
  constexpr E2m1Table kDoubled{0x03020100U, 0x0c080604U};
  const auto dot_of_four = [](std::uint32_t a, std::uint32_t b) {
    const std::uint32_t negative = ptx::permute(a ^ b, 0, 0xba98);  // each sign fills its byte
    const auto magnitudes = static_cast<int>(b & 0x7f7f7f7fU);
    return __dp4a(static_cast<int>(a & 0x7f7f7f7fU & ~negative), magnitudes, 0) -
           __dp4a(static_cast<int>(a & 0x7f7f7f7fU & negative), magnitudes, 0);
  };
  const auto half_of_scale = [](std::uint32_t scales, int scale_block) {
    const int exponent = static_cast<int>(scales >> 8 * scale_block & 0xff);
    return exponent == 0xff ? static_cast<double>(NAN) : __hiloint2double((exponent - 128 + 1023) << 20, 0);
  };

  const auto* key = reinterpret_cast<const std::uint32_t*>(params.cache.values(slot));
  const std::uint32_t key_scales = __float_as_uint(*params.cache.scale(slot));
  double sum = 0.0;
#pragma unroll 1
  for (int head = Warp::lane(); head < params.num_heads; head += Warp::kThreads) {
    const auto* query = reinterpret_cast<const std::uint32_t*>(params.query(row, head));
    const std::uint32_t query_scales = load_query_scales(params, row, head);
    double dot = 0.0;
#pragma unroll 1
    for (int scale_block = 0; scale_block < 4; ++scale_block) {
      int units = 0;
#pragma unroll 2
      for (int word = 4 * scale_block; word < 4 * scale_block + 4; ++word) {
        const uint2 a = kDoubled.unpack(query[word]);
        const uint2 b = kDoubled.unpack(key[word]);
        units += dot_of_four(a.x, b.x) + dot_of_four(a.y, b.y);
      }
      dot += units * half_of_scale(query_scales, scale_block) * half_of_scale(key_scales, scale_block);
    }
    sum += load_weight(params, row, head) * (dot < 0.0 ? 0.0 : dot);
  }
#pragma unroll 1
  for (int distance = 1; distance < Warp::kThreads; distance *= 2) sum += __shfl_xor_sync(Warp::kAll, sum, distance);
  return static_cast<float>(sum);
}

__device__ __noinline__ inline float rescore_fp4(const PagedParams& params, int row, int slot, float score,
                                                 unsigned lanes) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    const float exact = exact_fp4_score(params, Warp::from_lane(row, lane), Warp::from_lane(slot, lane));
    if (Warp::lane() == lane) score = exact;
  }
  return score;
}

// By a whole warp, with slot -1 in the lanes that have no key.
__device__ __forceinline__ float settle_fp4_score(const PagedParams& params, int row, int slot, float score) {
  const unsigned lanes = __ballot_sync(Warp::kAll, slot >= 0 && !(fabsf(score) < INFINITY));
  return lanes == 0 ? score : rescore_fp4(params, row, slot, score, lanes);
}

}  // namespace kvsieve::gpu
