// Scores keys with wgmma. Keys are the 64 rows and heads the columns, so the sum over heads stays in four lanes.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "common/ptx_sm90.cuh"
#include "common/team.cuh"
#include "indexer/gpu/query.cuh"
#include "indexer/hopper/key_pipeline.cuh"
#include "indexer/hopper/wgmma.cuh"

namespace kvsieve::hopper {

using gpu::Team;

// The team's four warpgroups take the block's tiles in turn; one more warp loads them.
template <int kHeads>
class Scorer {
  static constexpr int kWarpgroups = Team::kWarps / KeyPipeline::kWarpsPerTile;
  static constexpr int kHeadsPerProduct = lesser(kHeads, 64);
  static_assert(KeyPipeline::kStages % kWarpgroups == 0, "a warpgroup must see every phase of its stages");

 public:
  static constexpr int kThreads = Team::kThreads + Warp::kThreads;
  static constexpr std::size_t kMaxSharedBytes = 227 * 1024;

  using Params = KeySource;
  static Params make_params(const IndexerParams& params) { return make_key_source(params.cache); }

  struct Storage {
    alignas(kOperandAlignment) std::uint8_t query[kHeads * kHeadDim];
    KeyPipeline::Storage keys;
    alignas(16) float weights[kHeads];  // in weight_index order
  };

  __device__ Scorer(Storage& storage, const IndexerParams& params, const Params& source)
      : storage_(storage), params_(params), keys_(storage.keys, params, source) {
    // The shuffle tells the compiler that this is the same in all lanes.
    turn_ = Warp::from_lane(Warp::index() / KeyPipeline::kWarpsPerTile, 0);
    cursor_.stage = turn_;
  }

  __device__ void init() {
    keys_.init();
    __syncthreads();  // the ring's barriers are initialised
  }

  __device__ void load(gpu::Share& share) { keys_.fill(share); }

  __device__ void start_row(int row) {
    constexpr int kHeadsPerPass = Team::kThreads / gpu::kChunksPerHead;
    constexpr int kPasses = ceil_div(kHeads, kHeadsPerPass);
    const int head = Team::thread() / gpu::kChunksPerHead;
    const int chunk = Team::thread() % gpu::kChunksPerHead;
    uint4 values[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) values[i] = gpu::load_query_chunk(params_, row, head + i * kHeadsPerPass, chunk);
    const float weight = gpu::load_weight(params_, row, Team::thread());

#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int offset = swizzled_offset(head + i * kHeadsPerPass, 16 * chunk);
      if (head < kHeads) *reinterpret_cast<uint4*>(storage_.query + offset) = values[i];
    }
    if (Team::thread() < kHeads) storage_.weights[weight_index(Team::thread())] = weight;
    ptx::fence_async_proxy();  // the tensor cores read the query next
    Team::sync();
  }

  template <class Take>
  __device__ void score(const RowSpan& span, int begin_tile, int end_tile, Take take) {
    const int lane = Warp::lane();
    const int key = Warp::index() % KeyPipeline::kWarpsPerTile * 16 + lane / 4 + lane % 2 * 8;

    int tile = begin_tile + turn_;
#pragma unroll 1
    for (; tile < end_tile; tile += kWarpgroups, cursor_.advance(kWarpgroups)) {
      keys_.wait_until_filled(cursor_);
      const int position = tile * kTileKeys + key;
      const int slot = position < span.length ? keys_.slot(cursor_, key) : -1;
      const float scale = keys_.scale(cursor_, key);
      const float sum = sum_heads();
      if (lane % 4 < 2) take(position, slot, slot >= 0 ? sum * scale : -INFINITY);
    }
    turn_ = tile - end_tile;
  }

 private:
  // Puts the weights of a lane's next four columns side by side.
  __device__ static int weight_index(int head) { return (head & ~14) | (head & 6) << 1 | (head & 8) >> 2; }

  // The weighted sum for this lane's key of the current tile, which it releases. The order of the sum is part of the
  // contract: it must not depend on where the key is.
  __device__ float sum_heads() {
    float sums[2][2] = {};  // [key][even or odd head]
#pragma unroll
    for (int first_head = 0; first_head < kHeads; first_head += kHeadsPerProduct) {
      float dots[kHeadsPerProduct / 2];
      start_product(dots, keys_.values(cursor_), storage_.query + first_head * kHeadDim);
      float4 weights[kHeadsPerProduct / 16];
#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 16; ++i) {
        weights[i] = reinterpret_cast<const float4*>(storage_.weights + first_head + 16 * i)[Warp::lane() % 4];
      }
      finish_product(dots);
      if (first_head + kHeadsPerProduct == kHeads) keys_.release(cursor_);

#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 2; ++i) {
        const float4& four = weights[i / 8];
        const float weight = i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
        float& sum = sums[i / 2 % 2][i % 2];
        sum = fmaf(ptx::relu(dots[i]), weight, sum);
      }
    }

    // Four lanes hold parts of two keys. Even lanes end with the first key and odd lanes with the second.
    const float first = sums[0][0] + sums[0][1];
    const float second = sums[1][0] + sums[1][1];
    const bool odd = Warp::lane() % 2 != 0;
    const float half = (odd ? second : first) + __shfl_xor_sync(Warp::kAll, odd ? first : second, 1);
    return half + __shfl_xor_sync(Warp::kAll, half, 2);
  }

  Storage& storage_;
  const IndexerParams& params_;
  KeyPipeline keys_;
  KeyPipeline::Cursor cursor_;  // this warpgroup's next tile
  int turn_;                    // how many tiles go to other warpgroups before it
};

}  // namespace kvsieve::hopper
