// Attention with mma.sync, for compute capability 8.0 and later.
//
// Four warps share 16 queries. Each holds a quarter of their values in registers and multiplies it with that quarter of
// the keys. All four then add up the logits and run the same softmax, and each sums its quarter of the values.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "attention/backends.h"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/run.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gpu/tiles.cuh"

namespace kvsieve::portable {
namespace {

using gpu::Warp;

struct AttentionStorage {
  static constexpr int kTileQueries = 32;
  static constexpr int kTileKeys = 32;
  static constexpr int kQuarters = 4;
  static constexpr int kWarps = kTileQueries / 16 * kQuarters;
  static constexpr int kThreads = kWarps * Warp::kThreads;

  gpu::Tile<kTileKeys> tiles[2];
  float4 logits[kWarps][kTileKeys / 8][Warp::kThreads];
  alignas(4) std::uint8_t seen[2][kTileKeys];  // 0 or 1
  gpu::WorkItem item;
  gpu::Schedule<kTileQueries, kTileKeys> schedule;
};

// One item, by the whole block.
template <class Half>
class ItemAttention {
 public:
  __device__ ItemAttention(AttentionStorage& storage, const gpu::AttentionLaunch& params)
      : storage_(storage), params_(params), item_(storage.item) {}

  __device__ void run() {
    gpu::KeyPlace next = place(1);
    start_loading(0, place(0));
    load_queries();
    const int2 ends{visible_end(params_, item_, own_row()), visible_end(params_, item_, own_row() + 8)};
    const bool has_queries = first_row() < item_.num_queries;
#pragma unroll 1
    for (int tile = 0, position = item_.first_key; item_.has_tile(position); ++tile, position += kTileKeys) {
      ptx::wait_copies<0>();
      __syncthreads();  // this tile has landed, and the last one is read
      if (item_.has_tile(position + kTileKeys)) start_loading(1 - tile % 2, next);
      next = place(tile + 2);

      Tile& keys = storage_.tiles[tile % 2];
      const bool is_ragged = item_.common_end < lesser(position + kTileKeys, item_.end_key);
      const bool are_finite = !has_queries || multiply(keys);
      if (__syncthreads_or(is_ragged && !are_finite) != 0) {  // the logits are written
        keys.template make_values_finite<Half, AttentionStorage::kThreads>(static_cast<int>(threadIdx.x));
        __syncthreads();
      }
      const unsigned seen = __ballot_sync(Warp::kAll, storage_.seen[tile % 2][Warp::lane()] != 0);
      if (has_queries)
        add_tile(keys, seen & gpu::low_bits<unsigned>(ends.x - position),
                 seen & gpu::low_bits<unsigned>(ends.y - position));
    }
    if (has_queries) write();
  }

 private:
  static constexpr int kTileKeys = AttentionStorage::kTileKeys;
  static constexpr int kQuarters = AttentionStorage::kQuarters;
  static constexpr int kValues = kLatentDim / kQuarters;
  static constexpr int kLatentSteps = kValues / 16;  // one step of rope values follows
  using Tile = gpu::Tile<kTileKeys>;

  __device__ static int quarter() { return Warp::index() % kQuarters; }
  __device__ static int first_row() { return Warp::index() / kQuarters * 16; }
  __device__ static int own_row() { return first_row() + Warp::lane() / 4; }
  __device__ static int own_key() { return static_cast<int>(threadIdx.x / 8); }

  // d += a * b, for the four results from `d` on.
  __device__ static void add_product(float* d, uint4 a, std::uint32_t b0, std::uint32_t b1) {
    auto& four = *reinterpret_cast<float (*)[4]>(d);
    if constexpr (gpu::kIsBfloat<Half>) {
      ptx::mma_16x8x16_bfloat(four, {a.x, a.y, a.z, a.w}, b0, b1);
    } else {
      ptx::mma_16x8x16(four, {a.x, a.y, a.z, a.w}, b0, b1);
    }
  }

  __device__ gpu::KeyPlace place(int tile) const {
    return {params_, item_, item_.first_key + tile * kTileKeys + own_key()};
  }

  __device__ void start_loading(int stage, const gpu::KeyPlace& key) const {
    const std::uint16_t* rope = key.vector(params_, params_.keys.rope);
    storage_.tiles[stage].template start_loading<gpu::kLatentPanels>(0, own_key(),
                                                                     key.vector(params_, params_.keys.latent));
    storage_.tiles[stage].template start_loading<1>(gpu::kLatentPanels, own_key(), rope);
    ptx::commit_copies();
    if (Warp::lane() % 8 == 0) storage_.seen[stage][own_key()] = rope != nullptr;
  }

  __device__ void load_queries() {
    const auto load = [&](const Vectors<const std::uint16_t>& vectors, int first_value, uint4* steps, int count) {
      const auto pair = [&](int row, int value) {
        const std::uint16_t* vector = query_vector(params_, vectors, item_, lesser(row, item_.num_queries - 1));
        return reinterpret_cast<const std::uint32_t*>(vector + first_value + value)[Warp::lane() % 4];
      };
#pragma unroll
      for (int i = 0; i < count; ++i) {
        steps[i] = {pair(own_row(), 16 * i), pair(own_row() + 8, 16 * i), pair(own_row(), 16 * i + 8),
                    pair(own_row() + 8, 16 * i + 8)};
      }
    };
    load(params_.queries.latent, quarter() * kValues, queries_, kLatentSteps);
    load(params_.queries.rope, quarter() * 16, queries_ + kLatentSteps, 1);
  }

  // Writes the warp's part of the logits, and returns whether this lane's are finite.
  __device__ bool multiply(Tile& keys) const {
    float logits[kTileKeys / 2] = {};
#pragma unroll
    for (int i = 0; i <= kLatentSteps; ++i) {
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        const uint4 b = ptx::load_matrices(i < kLatentSteps ? own_square(keys, key, i)
                                                            : keys.square(key, kLatentDim / 16 + quarter()));
        add_product(logits + key / 2, queries_[i], b.x, b.z);
        add_product(logits + key / 2 + 4, queries_[i], b.y, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; i += 4) {
      storage_.logits[Warp::index()][i / 4][Warp::lane()] = {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
    }
    return gpu::are_finite(logits);
  }

  __device__ static const std::uint8_t* own_square(Tile& keys, int first_key, int step) {
    return keys.square(first_key, step) + quarter() * (kValues / gpu::kPanelValues) * Tile::kPanelBytes;
  }

  __device__ void add_tile(Tile& keys, unsigned first_mask, unsigned second_mask) {
    float logits[kTileKeys / 2] = {};
#pragma unroll
    for (int part = 0; part < kQuarters; ++part) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; i += 4) {
        const float4 four = storage_.logits[Warp::index() - quarter() + part][i / 4][Warp::lane()];
        logits[i] += four.x;
        logits[i + 1] += four.y;
        logits[i + 2] += four.z;
        logits[i + 3] += four.w;
      }
    }
    if (~(first_mask & second_mask) != 0) gpu::mask_logits(logits, first_mask, second_mask);
    gpu::rescale(sums_, softmax_.weigh(logits, params_.scale_log2));
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      const uint4 weights = gpu::pack_square<Half>(logits + key / 2);
#pragma unroll
      for (int i = 0; i < kLatentSteps; ++i) {
        const uint4 b = ptx::load_matrices<true>(own_square(keys, key, i));
        add_product(sums_ + 8 * i, weights, b.x, b.y);
        add_product(sums_ + 8 * i + 4, weights, b.z, b.w);
      }
    }
  }

  __device__ void write() const {
    const gpu::OnlineSoftmax::Total totals[] = {softmax_.total(0), softmax_.total(1)};
    if (item_.num_pieces > 1) {
      write_partial_values(params_, item_, first_row(), quarter() * kValues, sums_, {totals[0].scale, totals[1].scale});
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (quarter() == 0 && Warp::lane() % 4 == 0) write_lse(params_, item_, own_row() + 8 * row, totals[row].lse);
      std::uint16_t* out = query_vector(params_, params_.out, item_, own_row() + 8 * row);
      if (out == nullptr || item_.num_pieces > 1) continue;
      std::uint32_t* pairs = reinterpret_cast<std::uint32_t*>(out + quarter() * kValues) + Warp::lane() % 4;
      const float scale = totals[row].scale;
#pragma unroll
      for (int i = 0; i < kValues / 2; i += 4)
        pairs[i] = gpu::pack_pair<Half>(sums_[i + 2 * row] * scale, sums_[i + 2 * row + 1] * scale);
    }
  }

  AttentionStorage& storage_;
  const gpu::AttentionLaunch& params_;
  const gpu::WorkItem item_;
  uint4 queries_[kLatentSteps + 1];
  float sums_[kValues / 2] = {};
  gpu::OnlineSoftmax softmax_;
};

template <class Half>
__global__ void __launch_bounds__(AttentionStorage::kThreads, 1)
    attention_kernel(const __grid_constant__ gpu::AttentionLaunch params) {
  auto& storage = gpu::dynamic_shared<AttentionStorage>();
  static_assert(sizeof(storage) <= 99 * 1024);
  ptx::let_next_kernel_launch();
  gpu::touch_parameters(params);
  ptx::wait_for_earlier_kernels();
  storage.schedule.first(params, storage.tiles, storage.item);
  while (true) {
    __syncthreads();  // the item is written, and the last one's keys are read
    if (storage.item.num_queries == 0) return;
    ItemAttention<Half>(storage, params).run();
    if (Warp::uniform_index() == 0) storage.schedule.next(params, storage.item);
  }
}

}  // namespace

void mla_attention(const AttentionParams& params, const Context& context) {
  if (params.dtype == DType::kFloat16)
    return gpu::run_attention<attention_kernel<__half>, AttentionStorage>(params, context);
  gpu::run_attention<attention_kernel<__nv_bfloat16>, AttentionStorage>(params, context);
}

}  // namespace kvsieve::portable
