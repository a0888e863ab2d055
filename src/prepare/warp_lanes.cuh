// The lanes of a GPU's warp, as lane_vector.h describes them.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "prepare/params.h"

namespace kvsieve::gpu {

inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kEveryLane = 0xFFFFFFFFU;

// Stops the compiler from putting off the arithmetic behind these addresses. A prefetch that hardly ever runs does no
// harm, and unlike a branch it leaves the warp provably whole.
template <class First, class... Others>
__device__ __forceinline__ void compute_now(const First* first, const Others*... others) {
  const auto bits = (reinterpret_cast<std::uintptr_t>(first) ^ ... ^ reinterpret_cast<std::uintptr_t>(others));
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %1, 0x9e3779b9; @p prefetch.global.L2 [%0]; }" ::"l"(first),
               "r"(static_cast<std::uint32_t>(bits ^ bits >> 32)));
}

// Neighbouring lanes of a warp. The whole warp makes each call.
template <int kLanes>
struct WarpLanes {
  static constexpr int kCount = kLanes;
  const unsigned index = threadIdx.x % kLanes;

  __device__ __forceinline__ static std::uint32_t exchange(std::uint32_t word, int distance) {
    return __shfl_xor_sync(kEveryLane, word, distance);
  }

  __device__ __forceinline__ static std::uint32_t largest(std::uint32_t word) {
    if constexpr (kLanes == kWarpLanes) {
      word = __reduce_max_sync(kEveryLane, word);
    } else {
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) word = greater(word, exchange(word, distance));
    }
    return word;
  }

  // With few lanes the grid is large, and only its first blocks wait.
  template <class... Pointees>
  __device__ __forceinline__ static void await(const Pointees*... addresses) {
    if constexpr (kLanes >= kWarpLanes / 2) compute_now(addresses...);
    wait_for_earlier_kernels();
  }
};

using WholeWarp = WarpLanes<kWarpLanes>;

// The shuffle tells the compiler that a warp's lanes agree.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kEveryLane, threadIdx.x / kWarpLanes, 0); }

// PagedParams::request by a whole warp, which shrinks the search 32 times with each load.
__device__ __forceinline__ int find_request(const KeyPaging& batch, int row) {
  const int lane = static_cast<int>(WholeWarp().index);
  int first = 0;
  for (int count = batch.num_requests; count > 1;) {
    const int step = static_cast<int>(ceil_div<unsigned>(count, kWarpLanes));
    const bool looks = lane > 0 && lane * step < count;
    const RawIndex first_row = batch.q_indptr[first + (looks ? lane * step : 0)].load();
    const int skipped = __popc(__ballot_sync(kEveryLane, looks & first_row.below(row + 1))) * step;
    first += skipped;
    count = lesser(step, count - skipped);
  }
  return first;
}

}  // namespace kvsieve::gpu
