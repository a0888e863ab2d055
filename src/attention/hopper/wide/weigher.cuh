// The warpgroup that holds an item's queries in registers, and turns each tile of keys into softmax weights.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/warp_rows.cuh"
#include "attention/hopper/wide/storage.cuh"

namespace kvsieve::hopper::wide {

template <class Half, class Format, class Launch>
class Weigher {
 public:
  __device__ Weigher(Storage& storage, const Launch& params) : storage_(storage), params_(params) {}

  // Its first warp finds the next item, while the summers finish this one.
  __device__ void run() {
#pragma unroll 1
    for (int turn = 0; storage_.begin_item(turn); turn ^= 1) {
      weigh(storage_.items[turn]);
      if (rows_.first() == 0) storage_.schedule(params_).next(params_, storage_.items[turn ^ 1]);
      __syncwarp();
    }
  }

 private:
  static constexpr int kHeldSteps = (kLatentDim + kRopeDim) / 16 - Storage::kSharedSteps;
  static constexpr int kSteps = Format::kValues / 16;
  static constexpr int kFirstHalfSteps = kLatentDim / 2 / 16;
  static constexpr int kTileKeys = Storage::kTileKeys;
  static constexpr int kBarrier = Storage::kWeigherBarrier;

  __device__ Storage::Stage& stage() const { return storage_.stages[cursor_.index()]; }
  __device__ Tile& tile() const { return storage_.tiles[cursor_.index()]; }

  __device__ Tile& query_tile() const { return storage_.tiles[Storage::kStages - 1]; }

  __device__ void weigh(const gpu::WorkItem& item) {
    if (rows_.first() < item.num_queries) {
      rows_.start_loading<kLatentPanels>(
          query_tile(), 0, true,
          query_vector(params_, WarpRows::looks_up_rest() ? params_.queries.rope : params_.queries.latent, item,
                       rows_.looked_up()));
    }
    const int2 ends{gpu::visible_end(params_, item, rows_.held()), gpu::visible_end(params_, item, rows_.held() + 8)};
    uint4 queries[kHeldSteps];
    take_queries(queries);
    if (item.has_tile(item.first_key + (Storage::kStages - 1) * kTileKeys)) Storage::hand_over();

    if constexpr (!gpu::kIsDense<Launch>) storage_.sparse_schedule.prefetch_after(params_, item, threadIdx.x);
    __syncwarp();

    cursor_.rewind();
    gpu::OnlineSoftmax<Half, gpu::kIsDense<Launch>> softmax;
    int position = item.first_key;
#pragma unroll 1
    do {
      float logits[kTileKeys / 2];
      multiply(logits, queries, position == item.first_key);
      mask(logits, item, position, ends);
      stage().factors[WarpRows::quad()] = softmax.weigh(logits, params_.scale_log2);

      ptx::named_barrier<kBarrier, kWarpgroupThreads>();  // every warp has read the rope values
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
        ptx::store_matrices(tile().square(rows_.first(), kLatentDim / 16 + i), gpu::pack_square<Half>(logits + 8 * i));
      }
      ptx::fence_async_proxy();
      pass_on();
      position += kTileKeys;
    } while (position < item.end_key);
    give_summers_turn();

    const gpu::SoftmaxTotal first = softmax.total(0, params_.scale_log2);
    const gpu::SoftmaxTotal second = softmax.total(1, params_.scale_log2);
    storage_.scales[WarpRows::quad()] = {result_scale(params_, item, rows_.held(), first),
                                         result_scale(params_, item, rows_.held() + 8, second)};
    Storage::hand_over();
    const int row = Warp::lane() % 4;
    if (row < 2) write_lse(params_, item, rows_.held() + 8 * row, row == 0 ? first : second);
  }

  // A warp without queries takes whatever is there. That affects only its own rows.
  __device__ void take_queries(uint4 (&queries)[kHeldSteps]) const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int i = kHeldSteps; i < kSteps; ++i) {
      void* target = storage_.query_steps[i - kHeldSteps].at(rows_.first() + Warp::lane() % 16, Warp::lane() / 16 * 16);
      ptx::store_matrices(target, ptx::load_matrices(query_tile().square(rows_.first(), i)));
    }
    ptx::fence_async_proxy();
#pragma unroll
    for (int i = 0; i < kHeldSteps; ++i) queries[i] = ptx::load_matrices(query_tile().square(rows_.first(), i));
    ptx::named_barrier<kBarrier, kWarpgroupThreads>();
  }

  __device__ void pass_on() {
    stage().weighed.arrive();
    cursor_.end_phase();
    cursor_.advance();
  }

  // Holding the summers back until now gives the tensor cores work during the softmax.
  __device__ void give_summers_turn() const {
    if (rows_.first() == 0) storage_.stages[cursor_.previous()].summers_turn.arrive();
  }

  __device__ void multiply(float (&logits)[kTileKeys / 2], const uint4 (&queries)[kHeldSteps], bool is_first) const {
    const SharedOperand keys(tile().panels);
    const auto step = [&](int i) { return keys.step(i / 4 * (Tile::kPanelBytes / 32) + i % 4); };
    stage().landed[0].wait(cursor_.phase());
    ptx::fence_async_proxy();
    begin_steps();
    wgmma_step<false>(logits, queries[0], step(0), Half{});
#pragma unroll
    for (int i = 1; i < kHeldSteps; ++i) {
      if (i == kFirstHalfSteps) {
        stage().landed[1].wait(cursor_.phase());
        ptx::fence_async_proxy();
        begin_steps();
      }
      wgmma_step<true>(logits, queries[i], step(i), Half{});
    }
#pragma unroll
    for (int i = kHeldSteps; i < kSteps; ++i)
      wgmma_step<true>(logits, storage_.query_steps[i - kHeldSteps].descriptor(), step(i), Half{});
    commit_steps();
    if (!is_first) give_summers_turn();
    finish_product(logits);
  }

  __device__ void mask(float (&logits)[kTileKeys / 2], const gpu::WorkItem& item, int position, int2 ends) const {
    const std::uint64_t seen = stage().seen.bits();
    if (position + kTileKeys <= item.common_end && seen == ~std::uint64_t{0}) return;
    // A key that only some queries see gets a weight of 0 from the others, which must not meet NaN or infinity.
    if (gpu::kIsDense<Launch> && item.common_end < item.end_key &&
        ptx::named_barrier_or<kWarpgroupThreads>(kBarrier,
                                                 rows_.held() < item.num_queries && !gpu::are_finite(logits))) {
      gpu::make_finite<Half, kWarpgroupThreads>(tile().panels, kLatentPanels * Tile::kPanelBytes, threadIdx.x);
    }
    gpu::mask_logits(logits, seen & gpu::low_bits<std::uint64_t>(ends.x - position),
                     seen & gpu::low_bits<std::uint64_t>(ends.y - position));
  }

  Storage& storage_;
  const Launch& params_;
  WarpRows rows_;
  StageCursor cursor_;
};

}  // namespace kvsieve::hopper::wide
