// A warp that takes one segment of the values through both products of an item.
//
// A turn has three steps that do not depend on each other, so that their instructions fill each other's waits. It adds
// up the tile of two turns ago, transposes the last one, and widens and multiplies a new one.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/widening.cuh"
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
      State state;
      Earlier earlier;
      const ItemTiles tiles(params_, item);
#pragma unroll 1
      for (int list = 0; list < 2; ++list) {
        gpu::holds_fp4(params_, list != 0) ? take_tiles<Fp4Record>(state, earlier, tiles.size(list != 0))
                                           : take_tiles<Fp8Record>(state, earlier, tiles.size(list != 0));
      }
#pragma unroll 1
      for (int turns = 2; turns > 0; --turns, state.keys_before += kKeys) {
        const Turn turn = turn_.before(turns);
        wait_for_weights(turn);
        const Weights weights = load_weights(state, turn);
        if (is_rare(state, turn)) rescale(state, earlier, turn);
        if (turns == 2) hand_over({});
        add(state, weights);
        if (turns == 2) transpose(state);
      }
      if (gpu::Progress(state.keys_before - kKeys).is_long()) earlier.add_to(state.sums);
      finish(state.sums, item);
      turn_.advance();
    });
  }

 private:
  // Of an item. It starts with two tiles of zeros.
  struct State {
    Sums sums = {};
    Slice values = {};  // transposed
    Slice keys = {};
    int keys_before = -2 * kKeys;  // the tile in `values`
  };

  struct Weights {
    uint4 octets[kOctets];
  };

  template <class Record>
  __device__ void take_tiles(State& state, Earlier& earlier, int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles, cursor_.advance()) {
      Stage& stage = storage_.stages[cursor_.stage];
      const Turn turn = turn_.before(2);
      stage.landed.wait(cursor_.parity);
      wait_for_weights(turn);
      const unsigned seen = stage.seen;
      const Weights weights = load_weights(state, turn);
      if (__builtin_expect(is_rare(state, turn, seen == 0), false)) {
        if (__any_sync(Warp::kAll, seen == 0)) {
          stage.read.arrive();
          continue;
        }
        rescale(state, earlier, turn);
      }
      add(state, weights);
      transpose(state);
      state.keys.widen(Record{}, stage.records, segment_);
      multiply(state.keys);
      hand_over({seen, kUnit<Record>});
      stage.read.arrive();
      state.keys_before += kKeys;
      turn_.advance();
    }
  }

  __device__ void hand_over(typename Exchange<kHeads>::Contents contents) const {
    if (threadIdx.x == 0) exchange(turn_).contents = contents;
    exchange(turn_).multiplied.arrive();
  }

  __device__ void wait_for_weights(Turn turn) const { exchange(turn).weighed.wait(turn.parity()); }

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

  __device__ static void transpose(State& state) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i)
      state.values.pairs[i / 8][i % 8] = ptx::transposed_matrix(state.keys.pairs[i / 8][i % 8]);
  }

  // Calls use(index, factor) for each of the lane's heads.
  template <class Use>
  __device__ void apply_factors(Sums& sums, Turn turn, Use use) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const auto factors = load_as<float2>(exchange(turn).factors + own_head(octet, 0));
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) sums[4 * kSteps * octet + i] *= i % 2 == 0 ? factors.x : factors.y;
      use(2 * octet, factors.x);
      use(2 * octet + 1, factors.y);
    }
  }

  __device__ bool is_rare(const State& state, Turn turn, bool otherwise = false) const {
    const bool rescales = (load_as<std::uint32_t>(exchange(turn).rescales) != 0) & (state.keys_before >= 0);
    return __any_sync(Warp::kAll, otherwise | rescales | gpu::Progress(state.keys_before).starts_span());
  }

  __device__ void rescale(State& state, Earlier& earlier, Turn turn) const {
    const gpu::Progress progress(state.keys_before);
    earlier.advance(progress, state.sums);
    apply_factors(state.sums, turn, [&](int index, float factor) {
      if (progress.is_long()) earlier.rescale(index, factor);
    });
    __syncwarp();
  }

  __device__ Weights load_weights(const State& state, Turn turn) const {
    Weights weights;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const std::uint32_t* const row = exchange(turn).weights[8 * octet + Warp::lane() % 8] + Warp::lane() / 8 * 4;
      weights.octets[octet] =
          ptx::load_matrices(state.keys_before >= 0 ? static_cast<const void*>(row) : &storage_.zeros);
    }
    return weights;
  }

  // Values are the rows of this product.
  __device__ static void add(State& state, const Weights& weights) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets * kSteps; ++i) {
      const int octet = i % kOctets;
      const int step = i / kOctets % kSteps;
      const int half = i / kOctets / kSteps;
      const std::uint32_t* const first = state.values.pairs[2 * half] + 2 * step;
      const std::uint32_t* const last = state.values.pairs[2 * half + 1] + 2 * step;
      const uint4 own = weights.octets[octet];
      gpu::add_product<__nv_bfloat16>(*reinterpret_cast<float (*)[4]>(state.sums + 4 * (octet * kSteps + step)),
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
    target.write_four<__nv_bfloat16>(first, four);
  }

  __device__ void finish(Sums& sums, gpu::WorkItem item) const {
    wait_for_weights(turn_);
    apply_factors(sums, turn_, [](int, float) {});
    if constexpr (Shared::kJoins) {
      if (params_.pieces > 1) {
        const Join<kHeads> join(storage_.join, params_, item);
        gpu::Cluster::wait();  // the other blocks' barriers are ready
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) join.send_chunk(segment_, i, chunk(sums, i));
        ptx::named_barrier<kJoinBarrier, kJoinThreads>();
        return join.write(segment_, [](const gpu::ResultRow& target, int segment, int half, float4 four) {
          write(target, segment, half, four);
        });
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
