// Chooses how long the pieces of a batch's rows may be. Every block comes to the same choice by itself.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/gpu/request_cut.cuh"
#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

// 32 requests, and what comes before them.
struct RequestWindow {
  int first_request = -1;
  int first_item = 0;
  int first_partial = 0;
};

struct Split {
  float cost;  // the time until the last block is done, in tiles
  float density;
  int items;
  int partials;
  RequestWindow own_window;  // with the block's first item, if it has one
};

// Lives in shared memory.
template <class Cut>
class SplitChoice {
 public:
  static constexpr int kWarps = 8;

  // By the block's first kWarps warps. A small batch gives each tile of keys a block of its own. Otherwise each warp
  // tries one length, as a multiple of a block's even share of the work, and the last splits nothing.
  __device__ Split choose(const AttentionLaunch& params, int warp) {
    constexpr std::uint64_t kShares = 0x80'60'53'4a'40'20'15;  // in 64ths, the first warp's last
    constexpr int kFewPartials = 16;                           // for each block
    const int blocks = static_cast<int>(gridDim.x);
    read_requests(params, warp);
    sync();
    const Totals own = Warp::lane() < kWarps ? totals_[Warp::lane()] : Totals{};
    const Totals finest{Warp::sum(own.work), Warp::sum(own.items), Warp::sum(own.partials)};
    if (finest.items <= blocks && finest.partials <= lesser(kFewPartials * blocks, params.scratch.capacity)) {
      return {.density = kAlmostOne, .items = finest.items, .partials = finest.partials};
    }

    const auto work = static_cast<float>(finest.work);
    const auto shares = static_cast<float>(static_cast<int>(kShares >> 8 * warp) & 0xff);
    const float piece_tiles = ceilf(fmaxf(divide(shares * work, static_cast<float>(64 * blocks)), 1.0F));
    candidates_[warp] = estimate(params, work, warp == kWarps - 1 ? 0.0F : divide(kAlmostOne, piece_tiles));
    sync();
    const unsigned index = Warp::lane() % kWarps;
    const unsigned rank = __float_as_uint(candidates_[index].cost) / kWarps * kWarps + index;
    return candidates_[__reduce_min_sync(Warp::kAll, rank) % kWarps];
  }

  // As choose() has read it.
  __device__ const AttentionRequest& request(int index) const { return requests_[index + 1]; }

 private:
  static constexpr float kAlmostOne = 0.9999F;  // keeps an exact quotient from being rounded up
  static constexpr int kCeiling = 1 << 25;      // counts stop here, so that a warp can add them up

  __device__ static void sync() { ptx::named_barrier<15, kWarps * Warp::kThreads>(); }

  // With a piece for each tile of keys.
  struct alignas(16) Totals {
    int work;
    int items;
    int partials;
  };

  __device__ void read_requests(const AttentionParams& params, int warp) {
    constexpr int kMany = 1 << 12;  // more than there are blocks, so that larger counts need not be exact
    float work = 0.0F;
    int items = 0;
    int partials = 0;
#pragma unroll 1
    for (int first = warp * Warp::kThreads; first < params.num_requests + 2; first += kWarps * Warp::kThreads) {
      const int index = lesser(first + Warp::lane() - 1, params.num_requests);
      const AttentionRequest request = params.request(index);
      if (index + 1 != first + Warp::lane()) continue;
      requests_[index + 1] = request;
      Cut cut(params, request, 0.0F);
      work += cut.work(params, request);
      cut.queries = lesser(cut.queries, kMany);
      cut.pieces = lesser(greater(cut.key_tiles, 1), kMany);
      items += lesser(cut.query_tiles, kMany) * cut.pieces;
      partials += cut.partials();
    }
    const auto total = [](int count) { return Warp::sum(lesser(count, kCeiling / kWarps)); };
    totals_[warp] = {total(static_cast<int>(fminf(work, kCeiling))), total(items), total(partials)};
  }

  // By a warp.
  __device__ Split estimate(const AttentionLaunch& params, float work, float density) const {
    constexpr float kItemCost = 3.0F;
    constexpr float kMergeCost = 0.5F;
    constexpr float kPartialCost = 1.0F / 1500;
    RequestWindow window;
    RequestWindow own_window;
    int most_tiles = 0;
#pragma unroll 1
    for (; window.first_request <= params.num_requests; window.first_request += Warp::kThreads) {
      if (window.first_item <= static_cast<int>(blockIdx.x)) own_window = window;
      const int own = window.first_request + Warp::lane();
      Cut cut(params, own <= params.num_requests ? request(own) : AttentionRequest{}, density);
      cut.queries = lesser(cut.queries, 1 << 20);  // too many to split, and few enough to multiply
      const auto add = [](int before, int count) {
        return lesser(before + Warp::sum(lesser(count, kCeiling)), kCeiling);
      };
      window.first_item = add(window.first_item, cut.items());
      window.first_partial = add(window.first_partial, cut.partials());
      most_tiles = greater(most_tiles, cut.key_tiles);
    }
    const auto tiles = static_cast<float>(__reduce_max_sync(Warp::kAll, most_tiles));
    const float longest = ceilf(divide(kAlmostOne * tiles, fmaxf(ceilf(tiles * density), 1.0F)));

    const auto items = static_cast<float>(greater(window.first_item, 1));
    const float mean = divide(work, items);
    const float rounds = ceilf(divide(items - 0.5F, static_cast<float>(gridDim.x)));
    float cost = fmaxf(longest + kItemCost, rounds * (mean + kItemCost));
    if (rounds > 1.0F) cost += 0.5F * fmaxf(longest - mean, 0.0F);  // a long item may start late
    if (window.first_partial > 0) cost += kMergeCost + kPartialCost * static_cast<float>(window.first_partial);

    // A dropped item would leave the merge a gap.
    const bool fits =
        window.first_partial <= params.scratch.capacity && window.first_item < lesser(params.max_items + 1, kCeiling);
    return {density == 0.0F || fits ? cost : INFINITY, density, window.first_item, window.first_partial, own_window};
  }

  Totals totals_[kWarps];
  Split candidates_[kWarps];
  AttentionRequest requests_[kMaxSplitRequests + 2];
};

}  // namespace kvsieve::gpu
