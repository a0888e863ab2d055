// Chooses how long the pieces of a batch's rows may be. Every block comes to the same choice by itself.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/gpu/work_item.cuh"
#include "common/portability.h"
#include "common/ptx.cuh"
#include "common/team.cuh"

namespace kvsieve::gpu {

// Rows are split only in batches of up to this many requests.
inline constexpr int kMaxSplitRequests = 2048;

// 32 requests, and what comes before them.
struct RequestGroup {
  int first_request = -1;
  int first_item = 0;
  int first_partial = 0;
};

struct Split {
  float cost;  // the time until the last block is done, in tiles
  float density;
  int items;
  int partials;
  RequestGroup own_group;  // with the block's first item, if it has one
};

// Lives in shared memory.
template <class Cut>
class SplitChoice {
 public:
  static constexpr int kWarps = 8;

  // By the block's first kWarps warps. Each tries one length, as a multiple of a block's even share of the work. The
  // last splits nothing.
  __device__ void try_lengths(const AttentionLaunch& params, int warp) {
    constexpr std::uint64_t kShares = 0x80'60'53'4a'40'20'15;  // in 64ths, the first warp's last
    const float shares = __fdividef(static_cast<float>(static_cast<int>(kShares >> 8 * warp) & 0xff),
                                    static_cast<float>(64 * gridDim.x));
    read_requests(params);
    sync();
    float work = 0.0F;
    for (const float part : work_) work += part;
    const float piece_tiles = ceilf(fmaxf(shares * work, 1.0F));
    candidates_[warp] = estimate(params, work, warp == kWarps - 1 ? 0.0F : __fdividef(kAlmostOne, piece_tiles));
    sync();
  }

  // By a warp.
  __device__ const Split& best() const {
    const unsigned own = Warp::lane() % kWarps;
    const unsigned rank = __float_as_uint(candidates_[own].cost) / kWarps * kWarps + own;
    return candidates_[__reduce_min_sync(Warp::kAll, rank) % kWarps];
  }

  // As try_lengths() has read it.
  __device__ const AttentionRequest& request(int index) const { return requests_[index + 1]; }

 private:
  static constexpr float kAlmostOne = 0.9999F;  // keeps an exact quotient from being rounded up
  static constexpr int kCeiling = 1 << 25;      // counts stop here, so that a warp can add them up

  __device__ static void sync() { ptx::named_barrier<15, kWarps * Warp::kThreads>(); }

  __device__ void read_requests(const AttentionParams& params) {
    float work = 0.0F;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < params.num_requests + 2; i += kWarps * Warp::kThreads) {
      const AttentionRequest request = params.request(i - 1);
      requests_[i] = request;
      work += Cut(params, request, 0.0F).work(params, request);
    }
    work_[Warp::index()] = static_cast<float>(Warp::sum(static_cast<int>(fminf(work, kCeiling))));
  }

  // By a warp.
  __device__ Split estimate(const AttentionLaunch& params, float work, float density) const {
    constexpr float kItemCost = 3.0F;
    constexpr float kMergeCost = 0.5F;
    constexpr float kPartialCost = 1.0F / 1500;
    RequestGroup group;
    RequestGroup own_group;
    int most_tiles = 0;
#pragma unroll 1
    for (; group.first_request <= params.num_requests; group.first_request += Warp::kThreads) {
      if (group.first_item <= static_cast<int>(blockIdx.x)) own_group = group;
      const int own = group.first_request + Warp::lane();
      const Cut cut(params, own <= params.num_requests ? request(own) : AttentionRequest{}, density);
      const auto add = [](int before, int count) {
        return lesser(before + Warp::sum(lesser(count, kCeiling)), kCeiling);
      };
      group.first_item = add(group.first_item, cut.items());
      group.first_partial = add(group.first_partial, cut.partials());
      most_tiles = greater(most_tiles, cut.key_tiles);
    }
    const auto tiles = static_cast<float>(__reduce_max_sync(Warp::kAll, most_tiles));
    const float longest = ceilf(__fdividef(kAlmostOne * tiles, fmaxf(ceilf(tiles * density), 1.0F)));

    const auto items = static_cast<float>(greater(group.first_item, 1));
    const float mean = __fdividef(work, items);
    const float rounds = ceilf(__fdividef(items - 0.5F, static_cast<float>(gridDim.x)));
    float cost = fmaxf(longest + kItemCost, rounds * (mean + kItemCost));
    if (rounds > 1.0F) cost += 0.5F * fmaxf(longest - mean, 0.0F);  // a long item may start late
    if (group.first_partial > 0) cost += kMergeCost + kPartialCost * static_cast<float>(group.first_partial);

    // A dropped item would leave the merge a gap.
    const bool fits =
        group.first_partial <= params.scratch.capacity && group.first_item < lesser(params.max_items + 1, kCeiling);
    return {density == 0.0F || fits ? cost : INFINITY, density, group.first_item, group.first_partial, own_group};
  }

  alignas(16) float work_[kWarps];
  Split candidates_[kWarps];
  AttentionRequest requests_[kMaxSplitRequests + 2];
};

}  // namespace kvsieve::gpu
