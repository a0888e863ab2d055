// The warpgroup that adds up the workers' logits and turns them into weights. Each warp has a quarter of the heads.
//
// A head's weights are relative to a base, which is raised only when one of them would pass 8.
#pragma once

#include <cuda_bf16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/gpu/results.cuh"
#include "attention/hopper/sliced/items.cuh"

namespace kvsieve::hopper::sliced {

template <class Shared>
class Weigher {
  static constexpr int kHeads = Shared::kTileQueries;
  static constexpr int kWarpHeads = kHeads / kWarpgroupWarps;
  static constexpr int kLanes = Warp::kThreads / kWarpHeads;  // of a head
  static constexpr int kOwn = kKeys / kLanes;                 // keys of a lane,
  static constexpr int kRun = lesser(kOwn, 4);                // of which so many are neighbours
  static constexpr float kGrowth = 3.0F;

  struct alignas(4 * kRun) Logits {
    float values[kRun];
  };
  struct alignas(2 * kRun) Weights {
    std::uint32_t pairs[kRun / 2];
  };

 public:
  __device__ Weigher(Shared& storage, const SparseLaunch& params, int warp)
      : storage_(storage), params_(params), warp_(warp) {}

  __device__ void run() {
    for_items<kHeads>(params_, [&](const gpu::WorkItem& item, int) {
      if (params_.sinks.data != nullptr && head() < item.num_queries)
        ptx::prefetch_to_l1(params_.sinks.at(0, params_.num_heads.remainder(item.first_query + head())));
      __syncwarp();
      base_ = top_ = -FLT_MAX;  // finite, so that -inf less it is not NaN
      sum_ = 0.0F;
#pragma unroll 1
      for (bool is_first = true; weigh(is_first);) is_first = false;
      finish(item);
    });
  }

 private:
  __device__ Exchange<kHeads>& exchange() const { return storage_.exchanges[turn_.place()]; }

  // Eight lanes that read two heads find them in different banks if they are two apart.
  __device__ int head() const {
    const int own = Warp::lane() / kLanes;
    return warp_ * kWarpHeads + (kLanes == 4 ? own / 4 * 4 + own % 2 * 2 + own / 2 % 2 : own);
  }

  __device__ static int key(int i) { return (i / kRun * kLanes + Warp::lane() % kLanes) * kRun + i % kRun; }

  __device__ static float head_max(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value = fmaxf(value, __shfl_xor_sync(Warp::kAll, value, distance));
    return value;
  }

  __device__ void post() {
    exchange().weighed.arrive();
    turn_.advance();
  }

  __device__ void post_last(float factor) {
    if (Warp::lane() % kLanes == 0) exchange().factors[head()] = factor;
    post();
  }

  // Takes a turn, or returns false at the end of the item.
  __device__ bool weigh(bool is_first) {
    float logits[kOwn];
    exchange().multiplied.wait(turn_.parity());
    const auto [seen, unit] = exchange().contents;
#pragma unroll
    for (int first = 0; first < kOwn; first += kRun) {
      Logits parts[kWorkers];
#pragma unroll
      for (int worker = 0; worker < kWorkers; ++worker)
        parts[worker] = *reinterpret_cast<const Logits*>(exchange().logits[worker][head()] + key(first));
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const auto two = [&](int worker) { return parts[worker].values[i] + parts[worker + 1].values[i]; };
        const float logit = __fmul_rn(((two(0) + two(2)) + (two(4) + two(6))) * unit, params_.scale_log2);
        logits[first + i] = (seen >> key(0) & 1U << (first * kLanes + i)) != 0 ? logit : -INFINITY;
        top_ = fmaxf(top_, logits[first + i]);
      }
    }
    float factor = 1.0F;
    const bool raises = __any_sync(Warp::kAll, top_ - base_ > kGrowth || seen == 0);
    if (raises) {
      top_ = head_max(top_);
      if (__any_sync(Warp::kAll, seen == 0)) return false;
      const float base = top_ - base_ > kGrowth ? top_ : base_;
      factor = ptx::exp2(base_ - base);
      base_ = base;
      sum_ *= factor;
    }
    if (Warp::lane() % kLanes == 0) exchange().factors[head()] = factor;
    if (Warp::lane() == 0) exchange().rescales[warp_] = raises && !is_first;
    float added = 0.0F;
#pragma unroll
    for (int first = 0; first < kOwn; first += kRun) {
      Weights weights;
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const float2 pair{ptx::exp2(logits[first + i] - base_), ptx::exp2(logits[first + i + 1] - base_)};
        added += pair.x + pair.y;
        weights.pairs[i / 2] = gpu::pack_pair<__nv_bfloat16>(pair.x * unit, pair.y * unit);
      }
      *reinterpret_cast<Weights*>(exchange().weights[head()] + key(first) / 2) = weights;
    }
    post();
    sum_ += added;
    return true;
  }

  // The last factors turn the sums into results, or in a piece make them relative to its largest logit.
  __device__ void finish(gpu::WorkItem item) {
    const float top = top_;
    const float sum = gpu::warp_sum<kLanes>(sum_);
    if constexpr (Shared::kJoins) {
      if (params_.pieces > 1) {
        const Join<kHeads> join(storage_.join, params_, item);
        const float factor = ptx::exp2(base_ - top);
        gpu::Cluster::wait();  // the other blocks' barriers are ready
#pragma unroll
        for (int first = 0; first < gpu::kMaxClusteredBlocks; first += kLanes)
          join.send_total(head(), first + Warp::lane() % kLanes, {top, sum * factor});
        post_last(factor);
#pragma unroll
        for (int first = 0; first < kWarpHeads; first += 2) {
          join.find_shares(warp_ * kWarpHeads + first + Warp::lane() / 16, [&] {
            if (first + 2 == kWarpHeads) ptx::named_arrive_at<kJoinThreads>(kJoinBarrier);
          });
          __syncwarp();
        }
        return;
      }
    }
    item.num_pieces = 1;
    const gpu::SoftmaxTotal total{sum == 0.0F ? 0.0F : ptx::reciprocal(sum), base_ + ptx::log2(sum),
                                  sum == 0.0F ? -INFINITY : top};
    const float scale = result_scale(params_, item, head(), total);
    post_last(scale);
    if (Warp::lane() % kLanes == 0) write_lse(params_, item, head(), total);
    __syncwarp();
  }

  Shared& storage_;
  const SparseLaunch& params_;
  int warp_;
  Turn turn_;
  float base_;
  float top_;  // this and the next are of the lane's own keys, until the end
  float sum_;
};

}  // namespace kvsieve::hopper::sliced
