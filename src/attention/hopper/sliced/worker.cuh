// A warp that takes one segment of the values through both products of an item.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/hopper/sliced/items.cuh"
#include "attention/hopper/sliced/slice.cuh"
#include "cuda/ptx/transpose.cuh"

namespace kvsieve::hopper::sliced {

template <class Shared>
class Worker {
  static constexpr int kHeads = Shared::kTileQueries;
  static constexpr int kOctets = Shared::kOctets;
  static constexpr int kSteps = kPanelValues / 16;
  static constexpr int kQueryTiles = ceil_div(kHeads, 16);

  // For each octet of heads and each step, the results of a product whose rows are values.
  using Sums = float[kOctets * kSteps * 4];
  struct HeadsAsColumns {
    __device__ static constexpr int query_index(int value) { return value / (4 * kSteps) * 2 + value % 2; }
  };
  using Earlier = gpu::EarlierSums<kOctets * kSteps * 4, 2 * kOctets, HeadsAsColumns>;

 public:
  __device__ Worker(Shared& storage, const SparseLaunch& params, int segment)
      : storage_(storage), params_(params), segment_(segment) {}

  __device__ void run() {
    for_items<kHeads>(params_, [&](const gpu::WorkItem& item, int) {
      load_queries(item);
      Sums sums = {};
      Earlier earlier;
      Slice values;  // of the turn before
      int keys_before = -kKeys;  // that turn's tile
#pragma unroll 1
      for (int tiles = ItemTiles(params_, item).size(); tiles > 0; --tiles, cursor_.advance()) {
        Stage& stage = storage_.stages[cursor_.stage];
        stage.landed.wait(cursor_.parity);
        const Stage::Contents contents = stage.contents;
        if (__all_sync(Warp::kAll, contents.seen == 0)) {
          stage.read.arrive();
          continue;
        }
        Slice keys;
        if (__any_sync(Warp::kAll, contents.is_fp4 != 0)) {
          keys.widen_fp4(stage.records, segment_);
          multiply(keys);
        } else {
          keys.widen_fp8(stage.records, segment_);
          multiply(keys);
        }
        exchange(turn_).multiplied.arrive();
        stage.read.arrive();
        if (keys_before >= 0) add(sums, earlier, gpu::Progress(keys_before), values);
        transpose(values, keys);
        keys_before += kKeys;
        turn_.advance();
      }
      exchange(turn_).multiplied.arrive();
      if (keys_before >= 0) add(sums, earlier, gpu::Progress(keys_before), values);
      if (gpu::Progress(keys_before).is_long()) earlier.add_to(sums);
      finish(sums, item);
      turn_.advance();
    });
  }

 private:
  __device__ Exchange<kHeads>& exchange(Turn turn) const { return storage_.exchanges[turn.place()]; }

  __device__ void load_queries(const gpu::WorkItem& item) {
    uint4 values[2 * kQueryTiles][2] = {};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const std::uint16_t* query = query_vector(params_, params_.queries.latent, item, 8 * octet + Warp::lane() / 4);
      if (query == nullptr) continue;
      for (const int i : {0, 1})
        values[octet][i] = reinterpret_cast<const uint4*>(query + segment_ * kPanelValues)[Warp::lane() % 4 * 2 + i];
    }
#pragma unroll
    for (int i = 0; i < kQueryTiles * kSteps; ++i) {
      const auto pair = [&](int octet, int j) {
        return octet >= kOctets ? 0 : Slice::pair_of(values[i / kSteps * 2 + octet][i % kSteps / 2], i % 2 * 2 + j);
      };
      queries_[i / kSteps][i % kSteps] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
  }

  // Heads are the rows of this product.
  __device__ void multiply(const Slice& keys) const {
    float* const own = exchange(turn_).logits[segment_][Warp::lane() / 4] + Warp::lane() % 4 * 2;
    constexpr int kOctetFloats = 8 * sizeof(exchange(turn_).logits[0][0]) / sizeof(float);
#pragma unroll
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      float logits[kKeys / 8][4] = {};
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          gpu::add_product<__nv_bfloat16>(logits[i], queries_[tile][step],
                                          {keys.pairs[i][2 * step], keys.pairs[i][2 * step + 1]});
        }
#pragma unroll
        for (int row = 0; row < lesser(kOctets, 2); ++row) {
          *reinterpret_cast<float2*>(own + (2 * tile + row) * kOctetFloats + 8 * i) = {logits[i][2 * row],
                                                                                       logits[i][2 * row + 1]};
        }
      }
    }
  }

  __device__ static void transpose(Slice& values, const Slice& keys) {
    if constexpr (Shared::kHow == 0) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) values.pairs[i / 8][i % 8] = ptx::transposed_matrix(keys.pairs[i / 8][i % 8]);
    } else {
      const std::uint32_t one = Warp::lane() / 8 == Warp::lane() % 4 ? 0x3f80U << (Warp::lane() / 4 % 2 * 16) : 0;
#pragma unroll
      for (int i = 0; i < kKeys; i += 2) {
        float d[4] = {};
        gpu::add_product<__nv_bfloat16>(d, {one, 0, 0, one}, {keys.pairs[i / 8][i % 8], keys.pairs[i / 8][i % 8 + 1]});
        values.pairs[i / 8][i % 8] = gpu::pack_pair<__nv_bfloat16>(d[0], d[1]);
        values.pairs[i / 8][i % 8 + 1] = gpu::pack_pair<__nv_bfloat16>(d[2], d[3]);
      }
    }
  }

  __device__ void load_factors(float (&factors)[2 * kOctets], Turn turn) const {
    exchange(turn).weighed.wait(turn.parity());
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet)
      reinterpret_cast<float2*>(factors)[octet] = load_as<float2>(exchange(turn).factors + own_head(octet, 0));
  }

  __device__ static void rescale(Sums& sums, const float (&factors)[2 * kOctets]) {
#pragma unroll
    for (int i = 0; i < kOctets * kSteps * 4; ++i) sums[i] *= factors[HeadsAsColumns::query_index(i)];
  }

  // Of the turn before.
  __device__ void add(Sums& sums, Earlier& earlier, gpu::Progress progress, const Slice& values) const {
    earlier.advance(progress, sums);
    alignas(8) float factors[2 * kOctets];
    load_factors(factors, turn_.before());
    uint4 weights[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      weights[octet] =
          ptx::load_matrices(exchange(turn_.before()).weights[8 * octet + Warp::lane() % 8] + Warp::lane() / 8 * 4);
    }
    bool rescales = false;
    for (const float factor : factors) rescales |= factor != 1.0F;
    if (__builtin_expect(__any_sync(Warp::kAll, rescales), false)) {
      rescale(sums, factors);
#pragma unroll
      for (int i = 0; i < 2 * kOctets && progress.is_long(); ++i) earlier.rescale(i, factors[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets * kSteps; ++i) {
      const int step = i % kSteps;
      const int octet = i / kSteps % kOctets;
      const int half = i / kSteps / kOctets;
      const std::uint32_t* const first = values.pairs[2 * half] + 2 * step;
      const std::uint32_t* const last = values.pairs[2 * half + 1] + 2 * step;
      const uint4 own = weights[octet];
      gpu::add_product<__nv_bfloat16>(*reinterpret_cast<float (*)[4]>(sums + 4 * (octet * kSteps + step)),
                                      {first[0], first[1], last[0], last[1]},
                                      half == 0 ? uint2{own.x, own.y} : uint2{own.z, own.w});
    }
  }

  // As Join counts them. Its values are neighbours.
  __device__ static float4 chunk(const Sums& sums, int i) {
    const float* const first = sums + (i / 4 * kSteps + i % 2 * 2) * 4 + i / 2 % 2;
    return {first[0], first[2], first[4], first[6]};
  }

  __device__ static void write(const gpu::ResultRow& target, int segment, int half, float4 four) {
    const int row = Warp::lane() / 4;
    const int first = segment * kPanelValues + row / 2 * 16 + half * 8 + row % 2 * 4;
    void* values = reinterpret_cast<void* const&>(target);
    __builtin_assume(__isGlobal(values));
    static_cast<uint2*>(values)[first / 4] = {gpu::pack_pair<__nv_bfloat16>(four.x, four.y), gpu::pack_pair<__nv_bfloat16>(four.z, four.w)};
  }

  __device__ void finish(Sums& sums, gpu::WorkItem item) const {
    alignas(8) float factors[2 * kOctets];
    load_factors(factors, turn_);
    rescale(sums, factors);
    if constexpr (Shared::kJoins) {
      if (params_.pieces > 1) {
        const Join<kHeads> join(storage_.join, params_, item);
        gpu::Cluster::wait();  // the other blocks' barriers are ready
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) join.send_chunk(segment_, i, chunk(sums, i));
        ptx::named_barrier<1, kWorkers * Warp::kThreads + kWarpgroupThreads>();  // the weigher has written the shares
        return join.write(segment_, [](const gpu::ResultRow& target, int segment, int half, float4 four) { write(target, segment, half, four); });
      }
    }
    item.num_pieces = 1;
#pragma unroll
    for (int i = 0; i < 4 * kOctets; i += 2) {
      const gpu::ResultRow target(params_, item, own_head(i / 4, i / 2));
      if (!target.exists()) continue;
      for (const int half : {0, 1}) write(target, segment_, half, chunk(sums, i + half));
    }
    __syncwarp();
  }

  Shared& storage_;
  const SparseLaunch& params_;
  int segment_;
  typename Shared::Cursor cursor_;
  Turn turn_;
  uint4 queries_[kQueryTiles][kSteps];
};

}  // namespace kvsieve::hopper::sliced
