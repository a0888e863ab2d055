// Exact top-k for rows of up to 4,096 scores, with one team for each row. A thread has eight neighbouring positions. It
// loads their scores and page ids along with the row's length, so no pick waits for a lookup.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "select/score_types.cuh"
#include "select/team_select.cuh"
#include "topk/params.h"
#include "topk/route.h"

namespace kvsieve::gpu {

inline constexpr int kOnePassScores = kMaxOnePassWidth / Team::kThreads;  // for each thread

struct OnePassStorage {
  SelectStorage select;
  union {
    alignas(16) float scores[kMaxOnePassWidth];
    std::int32_t picks[kMaxOnePassWidth];  // once their places are known
  };
};

// Loads the thread's scores, of which `count` exist.
template <class Score>
__device__ __forceinline__ void load_own_scores(const Score* own, int count, FourScores<Score> (&fours)[2]) {
  if (count >= kOnePassScores && reinterpret_cast<std::uintptr_t>(own) % sizeof(fours[0]) == 0) {
    fours[0] = reinterpret_cast<const FourScores<Score>*>(own)[0];
    fours[1] = reinterpret_cast<const FourScores<Score>*>(own)[1];
    return;
  }
#pragma unroll
  for (int i = 0; i < kOnePassScores; ++i) {
    if (i < count) fours[i / 4].values[i % 4] = own[i];
  }
}

// The results of the thread's positions, of which the table holds `count`. Returns a bit for each that is seen.
template <bool kOnePage>
__device__ __forceinline__ unsigned load_own_results(const ResultMap& map, int first, int count,
                                                     int (&results)[kOnePassScores]) {
  constexpr int kPages = kOnePage ? 1 : kOnePassScores;
  RawIndex pages[kPages];
#pragma unroll
  for (int i = 0; i < kPages; ++i) pages[i] = map.pages.raw_or(i < count, map.page_size.quotient(first + i), 0);

  unsigned seen = 0;
  if constexpr (kOnePage) {
    // The first slot is a multiple of eight, so the others fit if it does.
    const int slot = map.pages.data != nullptr ? map.slot_on(pages[0], first) : map.result(first);
    seen = slot >= 0 || map.pages.data == nullptr ? ~0U : 0U;
#pragma unroll
    for (int i = 0; i < kOnePassScores; ++i) results[i] = static_cast<int>(static_cast<unsigned>(slot) + i);
  } else {
#pragma unroll
    for (int i = 0; i < kOnePassScores; ++i) {
      results[i] = map.slot_on(pages[i], first + i);
      seen |= results[i] >= 0 ? 1U << i : 0U;
    }
  }
  return seen;
}

// Eight neighbouring positions of a row.
template <class Score>
struct OwnRun {
  FourScores<Score> fours[2];
  int results[kOnePassScores];
  unsigned seen;

  __device__ float score(int i) const { return static_cast<float>(fours[i / 4].values[i % 4]); }

  // Writes them to a list, and counts them.
  __device__ void store(SelectStorage& storage, float* target) const {
    const auto own = [&](int i) { return (seen >> i & 1U) != 0 ? pickable(score(i)) : -INFINITY; };
#pragma unroll
    for (int i = 0; i < kOnePassScores; i += 4) {
      const float4 four{own(i), own(i + 1), own(i + 2), own(i + 3)};
      *reinterpret_cast<float4*>(target + i) = four;
      count_four(storage, four);
    }
  }
};

// Ends the kernel's prologue, loads a thread's runs from `first` on, one in every kMaxOnePassWidth, and returns the
// row's length. Unless they depend on arrays, the addresses are worked out while the kernel before still runs. Calls
// meanwhile() when the scores are on their way. `one_page` is for a page size that is a multiple of eight, or no table.
template <class Score, int kRuns, class Meanwhile>
__device__ int load_runs(const SelectionParams& params, int row, int first, bool one_page, OwnRun<Score> (&runs)[kRuns],
                         Meanwhile meanwhile) {
  if (params.starts.data != nullptr || params.table.table_rows.data != nullptr || params.table_starts.data != nullptr ||
      params.offsets.data != nullptr) {
    wait_for_earlier_kernels();
  }
  const ScoreRow most = params.widest_row(row);
  const ResultMap map = params.result_map(row);
  const Score* scores = static_cast<const Score*>(params.scores) + most.offset;
  asm volatile("" : "+l"(scores));
  __builtin_assume(__isGlobal(scores));
  wait_for_earlier_kernels();

  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) visit(runs[i], first + i * kMaxOnePassWidth);
  };
  const RawIndex units = params.raw_length(row);
  for_each_run([&](OwnRun<Score>& run, int own) {
    run.fours[0] = run.fours[1] = {};
    load_own_scores(scores + own, most.length - own, run.fours);
  });
  meanwhile();
  if (one_page) {
    for_each_run([&](OwnRun<Score>& run, int own) {
      run.seen = load_own_results<true>(map, own, most.length - own, run.results);
    });
  } else {
    for_each_run([&](OwnRun<Score>& run, int own) {
      run.seen = load_own_results<false>(map, own, most.length - own, run.results);
    });
  }
  const int length = units.clamped(most.length);
  for_each_run(
      [&](OwnRun<Score>& run, int own) { run.seen &= (1U << lesser(greater(length - own, 0), kOnePassScores)) - 1; });
  return length;
}

// Not for `fills`.
template <class Score, bool kOnePage>
__global__ void __launch_bounds__(Team::kThreads, 3) one_pass_kernel(const __grid_constant__ SelectionParams params) {
  using Select = TeamSelect<std::uint32_t, kOnePassScores / 4>;
  auto& storage = dynamic_shared<OnePassStorage>();
  storage.select.init();
  touch_parameters(params);
  Team::sync();

  const int row = static_cast<int>(blockIdx.x);
  const int first = kOnePassScores * Team::thread();
  std::int32_t* out = params.out_row(row);
  asm volatile("" : "+l"(out));
  __builtin_assume(__isGlobal(out));
  OwnRun<Score> runs[1];
  const int length = load_runs(params, row, first, kOnePage, runs, [] {});
  OwnRun<Score>& run = runs[0];

  Select::Places places;
  if (length > params.k) {
    run.store(storage.select, storage.scores + first);
    Select select(storage.select, storage.scores, kMaxOnePassWidth);
    select.decide(params.k, true);
    places = select.places();
  } else {
#pragma unroll
    for (int i = 0; i < kOnePassScores; ++i) {
      if (!(run.score(i) > -INFINITY)) run.seen &= ~(1U << i);
    }
    const Team::Scan scan = Team::exclusive_sum(storage.select.scans[0], __popc(run.seen));
    places = {run.seen, scan.before, scan.total};
  }

  // Passing the picks through shared memory lets warps write whole lines.
  const auto write = [&](std::int32_t* target, auto value) {
    std::int32_t* next = storage.picks + places.first;
#pragma unroll
    for (int i = 0; i < kOnePassScores; ++i) {
      if ((places.own >> i & 1U) != 0) *next++ = value(i);
    }
    Team::sync();  // the picks are in order
#pragma unroll 1
    for (int i = Team::thread(); i < params.k; i += Team::kThreads)
      target[i] = i < places.total ? storage.picks[i] : -1;
  };
  write(out, [&](int i) { return run.results[i]; });
  if (params.out_positions == nullptr) return;
  Team::sync();  // the picks are read
  write(params.out_positions + row * params.out_positions_stride, [&](int i) { return first + i; });
}

// Blocks start wherever there is room while the kernel before ends, and the fullest SM sets the time. So if two for
// each SM are enough, a block takes more than a third of its shared memory.
inline constexpr std::size_t kMaxOnePassBytes = 96 * 1024;
inline std::size_t pair_bytes(const DeviceFacts& device) {
  return lesser(device.max_shared_bytes / 3 + 1024, kMaxOnePassBytes);
}

inline bool runs_have_one_page(const SelectionParams& params) {
  return !params.table.given() || params.page_size % kOnePassScores == 0;
}

template <class Score>
void launch_one_pass(const DeviceFacts& device, const SelectionParams& params, const TopkRoute& route, void* stream) {
  const LaunchShape shape{route.blocks, Team::kThreads,
                          route.fits_in_pairs ? pair_bytes(device) : sizeof(OnePassStorage)};
  if (runs_have_one_page(params))
    return launch_dependent<one_pass_kernel<Score, true>, kMaxOnePassBytes>(device, shape, stream, params);
  launch_dependent<one_pass_kernel<Score, false>, kMaxOnePassBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu
