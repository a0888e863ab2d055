// The warpgroup that holds an item's queries in registers, and turns each tile of keys into softmax weights.
//
// It posts a tile's weights only when the next tile's logits are under way, so that the summers give the tensor cores
// work during its softmax. If that tile is late it posts at once, since the summers then hold up the loads.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/wide/storage.cuh"

namespace kvsieve::hopper::wide {

template <class Half, class Launch>
class Weigher {
  using Shared = Storage<Launch>;
  // float16 has no room to grow.
  using Softmax = gpu::OnlineSoftmax<Half, gpu::kIsBfloat<Half> ? 6 : 0, !gpu::kIsDense<Launch>>;
  static constexpr int kSteps = HalfToken::kValues / 16;
  static constexpr int kFirstLastStep = (kLatentPanels - 1) * kProductSteps;  // of `last_queries`
  static constexpr int kHeldSteps = kFirstLastStep - 1;
  static constexpr int kPostingStep =
      kFirstLastStep;  // the summers need about as long to start as the steps after it take
  using Queries = uint4[kHeldSteps];
  using Seen = std::conditional_t<gpu::kIsUnion<Launch>, std::uint32_t, std::uint64_t>;
  using Logits = float[Shared::kTileKeys / 2];

 public:
  __device__ Weigher(Shared& storage, const Launch& params) : storage_(storage), params_(params) {}

  __device__ void run() {
    storage_.jobs.for_each([&](const gpu::WorkItem& item, unsigned) {
      Queries queries;
      take_queries(queries);
      Softmax softmax;
      typename Softmax::Earlier earlier;
      const int end_key = Warp::from_lane(item.end_key, 0);
      int keys_before = 0;
      bool is_ready = false;
      for_tiles(item, cursor_, [&](int position) {
        const gpu::Progress progress(keys_before);
        Logits logits;
        Seen seen;
        multiply(logits, queries, is_ready, [&] {
          seen = load_seen();
          softmax.advance(earlier, progress);
        });
        const bool is_spoilt = mask(logits, seen, item, position);
        const float2 factors = softmax.weigh(logits, params_.scale_log2, earlier, progress);
        if constexpr (gpu::kIsDense<Launch> || gpu::kIsUnion<Launch>) mend_values(is_spoilt);
        is_ready = write_weights(logits, factors, softmax.own_sum(), position + Shared::kTileKeys < end_key);
        keys_before += Shared::kTileKeys;
      });
      if (gpu::Progress(keys_before - 1).is_long()) softmax.take_back(earlier);
      finish(item, softmax.total(0), softmax.total(1));
    });
  }

 private:
  __device__ typename Shared::Stage& stage() const { return storage_.stages[cursor_.stage]; }
  __device__ auto& tile() const { return storage_.tiles[cursor_.stage]; }

  __device__ void take_queries(Queries& queries) {
    stage().landed.wait(cursor_.parity);
    ptx::store_matrices(storage_.query_step.at(rows_.first() + Warp::lane() % 16, Warp::lane() / 16 * 16),
                        ptx::load_matrices(tile().square(rows_.first(), kHeldSteps)));
#pragma unroll
    for (int i = 0; i < kHeldSteps; ++i) queries[i] = ptx::load_matrices(tile().square(rows_.first(), i));
    ptx::fence_async_proxy();
    stage().read.arrive(2);
    ptx::named_barrier<kWeigherBarrier, kWarpgroupThreads>();  // `query_step` is written
    cursor_.advance();
  }

  // `is_ready` is what write_weights has returned. Calls meanwhile() when the tensor cores are busy.
  template <class Meanwhile>
  __device__ void multiply(Logits& logits, const Queries& queries, bool is_ready, Meanwhile meanwhile) {
    const auto step_of = [](const auto& panels, int i) {
      return SharedOperand(&panels).step(i / kProductSteps * (Tile::kPanelBytes / 32) + i % kProductSteps);
    };
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i == kFirstLastStep || (i == 0 && !is_ready)) {
        i == 0 ? stage().landed.wait(cursor_.parity) : storage_.rope_landed.wait(rope_parity_);
        ptx::fence_async_proxy();  // the tensor cores read what has landed, and the last tile's weights
      }
      if (i == 0 || i == kFirstLastStep) begin_steps();
      const std::uint64_t step =
          i < kLatentPanels * kProductSteps ? step_of(tile(), i) : step_of(storage_.rope, i % kProductSteps);
      if (i == 0) {
        wgmma_step<false>(logits, queries[0], step, Half{});
      } else if (i < kHeldSteps) {
        wgmma_step<true>(logits, queries[i], step, Half{});
      } else if (i == kHeldSteps) {
        wgmma_step<true>(logits, storage_.query_step.descriptor(), step, Half{});
      } else {
        wgmma_step<true>(logits, step_of(storage_.last_queries, i - kFirstLastStep), step, Half{});
      }
      if (i == kSteps - 1) commit_steps();
      if (i == kPostingStep) storage_.mailbox.posted.arrive_if(is_ready);
    }
    meanwhile();
    finish_product(logits);
    storage_.rope_read.arrive();
    rope_parity_ ^= 1;
  }

  // A bit for each key, or in a union for each of the lane's logits: the warp's two octets are a lane's two rows.
  __device__ Seen load_seen() const {
    if constexpr (!gpu::kIsUnion<Launch>) return stage().seen.bits();
    const uint4 words = reinterpret_cast<const uint4*>(stage().octets.bytes)[Warp::lane() % 4];
    const auto own = [&](std::uint32_t word) { return word >> rows_.first() / 8 & 0x03030303U; };
    return own(words.x) + 4 * own(words.y) + 16 * own(words.z) + 64 * own(words.w);
  }

  // Returns whether a key that only some queries see may hold NaN or infinity. Any row's logits show that.
  __device__ bool mask(Logits& logits, Seen seen, const gpu::WorkItem& item, int position) const {
    const auto is_spoilt = [&] {
      float zeros[2] = {};
#pragma unroll
      for (int i = 0; i < Shared::kTileKeys / 4; ++i)
        zeros[i % 2] = fmaf(logits[i / 2 * 4 + i % 2], 0.0F, zeros[i % 2]);
      return zeros[0] + zeros[1] != 0.0F;
    };
    if constexpr (gpu::kIsUnion<Launch>) {
      const bool result = is_spoilt();
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const int column = bit % 8 / 2 * 4 + bit / 8;
        if ((seen >> bit & 1U) == 0) logits[column / 2 * 4 + bit % 2 * 2 + column % 2] = -INFINITY;
      }
      return result;
    } else {
      const bool is_ragged = gpu::kIsDense<Launch> && position + Shared::kTileKeys > item.common_end;
      if (!is_ragged && seen == ~std::uint64_t{0}) return false;
      const bool result = is_ragged && is_spoilt();
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int end = gpu::visible_end(params_, item, rows_.held() + 8 * row);
        gpu::mask_logits(logits, row, is_ragged ? seen & gpu::low_bits<std::uint64_t>(end - position) : seen);
      }
      return result;
    }
  }

  // Where a query gives a key a weight of 0, it must not meet NaN or infinity.
  __device__ void mend_values(bool is_spoilt) const {
    if (ptx::named_barrier_or<kWarpgroupThreads>(kWeigherBarrier, is_spoilt))
      gpu::make_finite<Half, kWarpgroupThreads>(&tile(), sizeof(tile()), threadIdx.x % kWarpgroupThreads);
  }

  // Returns whether the next tile is ready to be multiplied. If not, the summers have their turn at once.
  __device__ bool write_weights(const Logits& weights, float2 factors, float sum, bool has_next) {
    uint4 squares[kProductSteps];
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i) squares[i] = gpu::pack_square<Half>(weights + 8 * i);
    typename Shared::Cursor next = cursor_;
    next.advance();
    const bool is_ready =
        __all_sync(Warp::kAll, has_next && storage_.stages[next.stage].landed.has_passed(next.parity));
    ptx::fence_async_proxy();  // for that tile, while the summers still read the last weights
    // No sum is negative. Asking keeps the compiler from leaving the exponentials until after the wait.
    parity_ ^= sum < 0.0F ? 1 : 0;
    storage_.mailbox.write(factors, parity_);
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i) ptx::store_matrices(storage_.weights.square(rows_.first(), i), squares[i]);
    if (!is_ready) {
      ptx::fence_async_proxy();  // the tensor cores read the weights next
      storage_.mailbox.posted.arrive();
    }
    return is_ready;
  }

  __device__ void finish(const gpu::WorkItem& item, gpu::SoftmaxTotal first, gpu::SoftmaxTotal second) {
    const int row = Warp::lane() % 4;
    if (row < 2) write_lse(params_, item, rows_.held() + 8 * row, row == 0 ? first : second);
    storage_.mailbox.write(
        {result_scale(params_, item, rows_.held(), first), result_scale(params_, item, rows_.held() + 8, second)},
        parity_);
    storage_.mailbox.posted.arrive();
  }

  Shared& storage_;
  const Launch& params_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
  int parity_ = 0;
  int rope_parity_ = 0;
};

}  // namespace kvsieve::hopper::wide
