// Attends an item's queries over its block. Two warpgroups take 64 queries each in turn, and each warp loads its own.
#pragma once

#include <cfloat>
#include <cstdint>

#include "attention/gpu/softmax.cuh"
#include "attention/gqa/by_block/block_tiles.cuh"
#include "cuda/ptx/wgmma_128.cuh"

namespace kvsieve::gpu::by_block {

// Methods are called by all threads.
template <class Half>
class Attender {
  static constexpr int kWarps = kThreads / Warp::kThreads;
  static constexpr int kWarpQueries = 16;
  static constexpr int kSteps = 8;  // of both products
  using Product = float[64];

 public:
  struct Storage {
    VectorRows<kWarpQueries> queries[kWarps];
    BlockTiles<Half> tiles;
    Item items[2];
  };

  __device__ Attender(Storage& storage, const Launch& params)
      : storage_(storage), params_(params), warp_(Warp::uniform_index()) {}

  // The first item is the block's own, and the others come by ticket.
  __device__ void run() {
    if (threadIdx.x == 0) storage_.items[0] = item_at(blockIdx.x);
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; Warp::uniform(storage_.items[turn].num_readers) != 0; turn ^= 1) {
      const Item& item = storage_.items[turn];
      // A value that is not finite must not meet the weight of 0 that it gets from a reader that does not see it. So
      // then the block is loaded for each reader alone, as far as that one sees it.
      int alone = -1;
#pragma unroll 1
      do {
        const int first_reader = item.first_reader + greater(alone, 0);
        const int num_queries = Warp::uniform((alone < 0 ? item.num_readers : 1) * params_.heads_per_key);
        const Reader* const readers = params_.scratch.readers + first_reader;
        const Reader first = reader_of(readers, num_queries, warp_ * kWarpQueries);
        const bool is_finite =
            storage_.tiles.load(params_, item, alone < 0 ? item.num_keys : readers->num_keys, warp_, [&] {
              start_loading(first, warp_ * kWarpQueries);
              if (threadIdx.x == 0 && alone < 0)
                storage_.items[turn ^ 1] = item_at(gridDim.x + atomicAdd(&counters().tickets, 1));
              __syncwarp();
            });
        if (Warp::uniform(is_finite) || alone >= 0) {
          attend(readers, num_queries, first);
          if (alone < 0) alone = item.num_readers;
        }
        alone = Warp::uniform(alone + 1 < item.num_readers ? alone + 1 : -1);
        __syncthreads();  // the tiles and the item are read
      } while (alone >= 0);
    }
  }

 private:
  __device__ Counters& counters() const { return params_.scratch.counters[params_.key_head]; }

  __device__ Item item_at(unsigned index) const {
    return index < counters().items ? params_.scratch.items[params_.first_of_lists(params_.key_head) + index] : Item{};
  }

  // Of the lane's query among the 16 from `first` on. Past the last query, it sees no keys.
  __device__ Reader reader_of(const Reader* readers, int num_queries, int first) const {
    const int query = first + Warp::lane() % kWarpQueries;
    return query < num_queries ? readers[params_.pick_queries.quotient(query)] : Reader{};
  }

  __device__ int head_of(int first) const {
    return params_.pick_queries.remainder(first + Warp::lane() % kWarpQueries);
  }

  __device__ void start_loading(Reader reader, int first) const {
    const std::uint16_t* const query =
        params_.queries.latent.at(params_.first_row + params_.row_picks.quotient(reader.pick),
                                  params_.key_head * params_.heads_per_key + head_of(first));
    storage_.queries[warp_].template start_copying<kWarpQueries>(0, reader.num_keys != 0 ? query : nullptr);
  }

  __device__ void attend(const Reader* readers, int num_queries, Reader reader) const {
    constexpr int kStride = kWarps * kWarpQueries;
#pragma unroll 1
    for (int first = warp_ * kWarpQueries; first / 64 * 64 < num_queries; first += kStride) {
      const Reader next = reader_of(readers, num_queries, first + kStride);
      Product product;
      multiply(product);
      if ((first + kStride) / 64 * 64 < num_queries) start_loading(next, first + kStride);
      const int own = (reader.pick * params_.heads_per_key + head_of(first)) << 8 | reader.num_keys;
      mask(product, own & 0xff);
      uint4 weights[kSteps];
      const SoftmaxTotal total = weigh(weights, product);
      add(product, weights);
      write(product, total, own);
      reader = next;
    }
  }

  __device__ void multiply(Product& logits) const {
    ptx::wait_copies<0>();
    __syncwarp();
    uint4 queries[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) queries[i] = ptx::load_matrices(storage_.queries[warp_].square(0, i));
    const hopper::SharedOperand keys(&storage_.tiles.keys);
    hopper::begin_steps();
    hopper::wgmma_step_128<Half, false, false>(logits, queries[0], keys.step(0));
#pragma unroll
    for (int i = 1; i < kSteps; ++i)
      hopper::wgmma_step_128<Half, true, false>(logits, queries[i], keys.step(i / 4 * kPanelBytes / 32 + i % 4));
    hopper::commit_steps();
    hopper::finish_product(logits);
    __syncwarp();  // the queries are read
  }

  // FP8 keys' scale goes into that of the softmax, unless that would no longer be positive and finite.
  __device__ float folded_scale() const {
    return params_.scale_log2 * (params_.is_fp8 ? params_.keys.scale(params_.key_head) : 1.0F);
  }
  __device__ bool folds_scale() const { return folded_scale_ >= FLT_MIN && folded_scale_ <= FLT_MAX; }

  __device__ void mask(Product& logits, int num_keys) const {
    if (__builtin_expect(params_.is_fp8 && !folds_scale(), false)) {
      const float scale = params_.keys.scale(params_.key_head);
      for (float& logit : logits) logit *= scale;
    }
    if (__all_sync(Warp::kAll, num_keys % kKeys == 0 && storage_.tiles.seen[Warp::lane() % 4] == ~0U)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int end = Warp::from_lane(num_keys, Warp::lane() / 4 + 8 * row);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mask_logits(*reinterpret_cast<float (*)[16]>(logits + 16 * i), row,
                    storage_.tiles.seen[i] & low_bits<unsigned>(end - 32 * i));
      }
    }
  }

  // Returns the total of the lane's first row in even lanes, and of its second in odd ones.
  __device__ SoftmaxTotal weigh(uint4 (&weights)[kSteps], Product& logits) const {
    OnlineSoftmax<Half> softmax;
    typename OnlineSoftmax<Half>::Earlier none;
    softmax.weigh(logits, folds_scale() ? folded_scale_ : params_.scale_log2, none, Progress(0));
#pragma unroll
    for (int i = 0; i < kSteps; ++i) weights[i] = pack_square<Half>(logits + 8 * i);
    const SoftmaxTotal totals[] = {softmax.total(0), softmax.total(1)};
    return Warp::lane() % 2 == 0 ? totals[0] : totals[1];
  }

  __device__ void add(Product& sums, const uint4 (&weights)[kSteps]) const {
    const hopper::SharedOperand values(&storage_.tiles.values);
    hopper::begin_steps();
    hopper::wgmma_step_128<Half, false, true>(sums, weights[0], values.transposed_step(0, kPanelBytes));
#pragma unroll
    for (int i = 1; i < kSteps; ++i)
      hopper::wgmma_step_128<Half, true, true>(sums, weights[i], values.transposed_step(i, kPanelBytes));
    hopper::commit_steps();
    hopper::finish_product(sums);
  }

  // A result's values are in a unit that brings the largest to between 1 and 2. `own` has the place of the result of
  // the lane's query, and in its lowest byte the keys that it sees.
  __device__ void write(const Product& sums, SoftmaxTotal total, int own) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[] = {FLT_MIN, FLT_MIN};
#pragma unroll
      for (int i = 0; i < 32; ++i) tops[i % 2] = fmaxf(tops[i % 2], fabsf(sums[i / 2 * 4 + 2 * row + i % 2]));
      const std::uint32_t unit = __float_as_uint(fminf(row_max(fmaxf(tops[0], tops[1])), 0x1p126F)) & 0x7f800000U;
      const float inverse = __uint_as_float(0x7f000000U - unit);
      const unsigned query = Warp::from_lane(own, Warp::lane() / 4 + 8 * row);
      if ((query & 0xff) == 0) continue;
      if (Warp::lane() % 4 == row)
        params_.scratch.totals[query >> 8] = {total.lse, total.scale * __uint_as_float(unit)};
      uint4* const target =
          reinterpret_cast<uint4*>(params_.scratch.values) + (query >> 8) * Scratch::kChunks + Warp::lane() % 4;
      const auto pair = [&](int i) {
        return pack_pair<__half>(sums[4 * i + 2 * row] * inverse, sums[4 * i + 2 * row + 1] * inverse);
      };
#pragma unroll
      for (int i = 0; i < Scratch::kChunks; i += 4) target[i] = {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)};
    }
    __syncwarp();
  }

  static constexpr int kPanelBytes = VectorRows<kKeys>::kPanelBytes;

  Storage& storage_;
  const Launch& params_;
  int warp_;
  float folded_scale_ = __uint_as_float(Warp::uniform(__float_as_uint(folded_scale())));
};

}  // namespace kvsieve::gpu::by_block
