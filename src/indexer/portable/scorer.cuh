// Scores keys with float16 mma.sync, which is exact for E4M3 values, on sm_80 and later.
//
// A dot product allows any order of its terms if both sides use it, so keys go from global memory straight into the
// fragments, 16 neighbouring bytes to a lane. That leaves shared memory to the query and the candidate list.
#pragma once

#include <cuda_fp16.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "common/ptx.cuh"
#include "common/team.cuh"
#include "indexer/gpu/query.cuh"
#include "indexer/gpu/schedule.cuh"
#include "indexer/portable/widen.cuh"

namespace kvsieve::portable {

using gpu::RowSpan;
using gpu::Team;
using gpu::Warp;

// Each warp takes 32 keys at a time, as two fragments of 16 rows, and runs over the heads eight at a time.
class Scorer {
  static constexpr int kSteps = kHeadDim / 16;  // one for each 32-bit word that a lane holds of a key

 public:
  static constexpr int kThreads = Team::kThreads;
  static constexpr std::size_t kMaxSharedBytes = 99 * 1024;  // the limit of sm_86, sm_89 and sm_120

  struct Params {
    bool keys_are_aligned;  // to 16 bytes
  };

  static Params make_params(const IndexerParams& params) {
    return {reinterpret_cast<std::uintptr_t>(params.cache.data) % 16 == 0 && params.cache.page_stride_bytes % 16 == 0};
  }

  struct Storage {
    uint4 query[gpu::kMaxPaddedHeads / 8][kSteps / 2][Warp::kThreads];  // fragments for two steps each
    float weights[gpu::kMaxPaddedHeads];
  };

  __device__ Scorer(Storage& storage, const IndexerParams& params, const Params& options)
      : storage_(storage), params_(params), options_(options) {}

  __device__ void init() {}

  __device__ void start_row(int row) {
    const int chunk = Team::thread() % gpu::kChunksPerHead;
    for (int head = Team::thread() / gpu::kChunksPerHead; head < round_up(params_.num_heads, 8);
         head += Team::kThreads / gpu::kChunksPerHead) {
      const uint4 words = gpu::load_query_chunk(params_, row, head, chunk);
      const int lane = head % 8 * 4 + chunk % 4;
      storage_.query[head / 8][chunk / 4 * 2][lane] = query_fragments(words.x, words.y);
      storage_.query[head / 8][chunk / 4 * 2 + 1][lane] = query_fragments(words.z, words.w);
    }
    if (Team::thread() < gpu::kMaxPaddedHeads) {
      storage_.weights[Team::thread()] = gpu::load_weight(params_, row, Team::thread());
    }
    Team::sync();  // the query is written
  }

  template <class Take>
  __device__ void score(const RowSpan& span, int begin_tile, int end_tile, Take take) const {
    const PagedCache& cache = params_.cache;
    const TableLine line = params_.table_line(span.row);
    const auto page_at = [&](int position) {
      return position < span.end_position() ? line.page(cache, position) : no_page();
    };

    // A lane answers for the key whose sum it ends with. Four neighbouring lanes load their four keys together.
    const int own_key = Warp::lane() / 4 + Warp::lane() % 4 * 8;
    int position = begin_tile * gpu::kTileKeys + Warp::index() * Warp::kThreads + own_key;
    RawIndex next_page = page_at(position + Team::kThreads);
    int slot = slot_on(page_at(position), cache, position);
#pragma unroll 1
    for (; position < end_tile * gpu::kTileKeys; position += Team::kThreads) {
      std::uint32_t words[4][kSteps];
#pragma unroll
      for (int i = 0; i < 4; ++i) load_key(words[i], __shfl_sync(Warp::kAll, slot, i, 4));
      const float scale = slot >= 0 ? *cache.scale(slot) : 0.0F;

      // The next keys travel to L2 while these are scored.
      const int next_slot = slot_on(next_page, cache, position + Team::kThreads);
      next_page = page_at(position + 2 * Team::kThreads);
      if (next_slot >= 0) {
        ptx::prefetch_to_l2(cache.values(next_slot));
        ptx::prefetch_to_l2(cache.scale(next_slot));
      }

      const float sum = sum_heads(words);
      take(position, slot, slot >= 0 ? sum * scale : -INFINITY);
      slot = next_slot;
    }
  }

 private:
  // Widened keys are 2^-8 times their value. Queries are made 2^7 times theirs, the most that float16 holds.
  static constexpr float kQueryGain = 32768.0F;
  static constexpr float kSumGain = 2.0F;

  __device__ static std::uint32_t query_pair(std::uint32_t word, std::uint32_t widened) {
    if (has_nan(nan_flags(word))) return 0x7fff7fffU;
    const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(widened), __float2half2_rn(kQueryGain));
    return reinterpret_cast<const std::uint32_t&>(pair);
  }

  __device__ static uint4 query_fragments(std::uint32_t first, std::uint32_t second) {
    return {query_pair(first, widen_even_bytes(first)), query_pair(first, widen_odd_bytes(first)),
            query_pair(second, widen_even_bytes(second)), query_pair(second, widen_odd_bytes(second))};
  }

  // This lane's quarter of a key: 16 bytes from each half.
  __device__ void load_key(std::uint32_t (&words)[kSteps], int slot) const {
    const auto* source = reinterpret_cast<const std::uint32_t*>(params_.cache.values(slot)) + Warp::lane() % 4 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half, source += kHeadDim / 8) {
      uint4 four{};
      if (slot >= 0 && options_.keys_are_aligned) four = __ldcs(reinterpret_cast<const uint4*>(source));
      if (slot >= 0 && !options_.keys_are_aligned) four = {source[0], source[1], source[2], source[3]};
      words[4 * half] = four.x;
      words[4 * half + 1] = four.y;
      words[4 * half + 2] = four.z;
      words[4 * half + 3] = four.w;
    }
  }

  // The order of the sum is part of the contract: it must not depend on where the key is.
  __device__ float sum_heads(const std::uint32_t (&words)[4][kSteps]) const {
    std::uint32_t keys[2][kSteps][4];
    float sums[4];
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      std::uint32_t flags = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        flags |= nan_flags(words[key][step]);
        keys[key / 2][step][key % 2] = widen_even_bytes(words[key][step]);
        keys[key / 2][step][key % 2 + 2] = widen_odd_bytes(words[key][step]);
      }
      sums[key] = has_nan(flags) ? NAN : 0.0F;
    }

#pragma unroll 1
    for (int group = 0; 8 * group < params_.num_heads; ++group) {
      float dots[2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const uint4 query = storage_.query[group][step / 2][Warp::lane()];
#pragma unroll
        for (int i = 0; i < 2; ++i) ptx::mma_16x8x16(dots[i], keys[i][step], query.x, query.y);
#pragma unroll
        for (int i = 0; i < 2; ++i) ptx::mma_16x8x16(dots[i], keys[i][step + 1], query.z, query.w);
      }
      const float2 weights = reinterpret_cast<const float2*>(storage_.weights)[4 * group + Warp::lane() % 4];
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        sums[key] = fmaf(ptx::relu(dots[key / 2][key % 2 * 2]), weights.x, sums[key]);
        sums[key] = fmaf(ptx::relu(dots[key / 2][key % 2 * 2 + 1]), weights.y, sums[key]);
      }
    }

    // Four lanes hold parts of four keys; lane c ends with key c.
    const auto fold = [](float low, float high, int distance) {
      const bool upper = (Warp::lane() & distance) != 0;
      return (upper ? high : low) + __shfl_xor_sync(Warp::kAll, upper ? low : high, distance);
    };
    const float front = fold(sums[0], sums[1], 1);
    const float back = fold(sums[2], sums[3], 1);
    return fold(front, back, 2) * kSumGain;
  }

  Storage& storage_;
  const IndexerParams& params_;
  const Params& options_;
};

}  // namespace kvsieve::portable
