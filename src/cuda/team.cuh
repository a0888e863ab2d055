// Who cooperates: a warp, and the team of a block's first 512 threads. A block may have more, which load for it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/sm80.cuh"

namespace kvsieve::gpu {

struct Warp {
  static constexpr int kThreads = 32;
  static constexpr unsigned kAll = 0xffffffffU;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kThreads); }
  __device__ static int index() { return static_cast<int>(threadIdx.x / kThreads); }

  template <class T>
  __device__ static T from_lane(T value, int source) {
    return __shfl_sync(kAll, value, source);
  }

  // By whole warps, for a value that their lanes agree on. The compiler now knows that too, of it and of any branch
  // that depends on it. It does not know so of what a call or a barrier returns.
  __device__ static int uniform(int value) { return from_lane(value, 0); }
  __device__ static int uniform_index() { return uniform(index()); }

  // The same value, which the compiler now keeps in a register and does not work out again in every turn of a loop.
  template <class T>
  __device__ static T held(T value) {
    if constexpr (std::is_pointer_v<T>)
      return reinterpret_cast<T>(held(reinterpret_cast<std::uintptr_t>(value)));
    else
      return from_lane(value, lane());
  }

  // After a loop with atomics that the lanes leave at different times. The compiler takes it for a lock, and would no
  // longer count on them being together. That costs a scorer in the same kernel its uniform registers, and a fifth of
  // its speed. The sign of it is BRA.DIV in the kernel's SASS.
  __device__ static void rejoin() { __syncwarp(); }

  __device__ static int sum(int value) { return __reduce_add_sync(kAll, value); }

  __device__ static int inclusive_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < kThreads; distance *= 2) value = ptx::add_from_lane_below(value, distance);
    return value;
  }

  // Lanes `distance` apart hold parts of two sums. The lower one gets the first sum, and the upper one the second.
  __device__ static float fold(float first, float second, int distance) {
    const bool is_upper = (lane() & distance) != 0;
    return (is_upper ? second : first) + __shfl_xor_sync(kAll, is_upper ? first : second, distance);
  }

  // The first lane that passes true, or -1.
  __device__ static int first(bool value) { return __ffs(static_cast<int>(__ballot_sync(kAll, value))) - 1; }
};

struct Team {
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * Warp::kThreads;

  struct ScanStorage {
    int warp_totals[kWarps];
  };

  struct Scan {
    int before;
    int total;
  };

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static bool is_last_warp() { return Warp::index() == kWarps - 1; }
  __device__ static void sync() { ptx::named_barrier<1, kThreads>(); }
  __device__ static bool sync_any(bool value) { return ptx::named_barrier_or<kThreads>(1, value); }
  __device__ static int sync_count(bool value) { return ptx::named_barrier_count<1, kThreads>(value); }

  // Counts this team among `teams`, and tells whether it is the last. That one sees all that the others wrote before.
  // The count wraps to 0, which leaves it clean.
  __device__ static bool arrives_last(std::uint32_t* count, int teams) {
    const auto last = static_cast<std::uint32_t>(teams - 1);
    sync();  // orders the team's stores before the count, as the next one orders its loads after it
    return sync_any(thread() == 0 && ptx::increment_wrapping(count, last) == last);
  }

  // Syncs once. The team must sync again before it reuses `storage`.
  __device__ static Scan exclusive_sum(ScanStorage& storage, int value) {
    const int through = Warp::inclusive_sum(value);
    if (Warp::lane() == Warp::kThreads - 1) storage.warp_totals[Warp::index()] = through;
    sync();
    const int warp_total = Warp::lane() < kWarps ? storage.warp_totals[Warp::lane()] : 0;
    return {Warp::sum(Warp::lane() < Warp::index() ? warp_total : 0) + through - value, Warp::sum(warp_total)};
  }
};

}  // namespace kvsieve::gpu
