// The indexer kernel of both GPU back ends. A Scorer turns tiles of keys into scores, and a Sink takes them.
//
// Scorer: kThreads, kMaxSharedBytes, Params, Storage, and
//   init()                       by all threads, before any global memory is touched
//   load(share)                  by the threads past the team, if it has any
//   start_row(row)               by the team, once it is done with the last row; syncs
//   score(span, from, to, take)  by the team; calls take(position, slot, score) once for each position of these tiles,
//                                with slot -1 and score -inf for an unseen key. Tiles are asked for in order.
#pragma once

#include <cstddef>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "indexer/gpu/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// When indexer_kernel leaves its rows to group_kernel.
struct Yielding {
  const int* is_done = nullptr;  // optional: not 0 if that kernel has taken them
  bool to_several_rows = false;  // if some request has several rows
};

template <class Scorer, class Sink>
struct KernelParams {
  typename Scorer::Params scorer;
  PagedParams indexer;
  LaunchRows rows;
  Yielding yielding;
  RowParts unscored;
  typename Sink::Params sink;
};

template <class Scorer, class Sink>
struct KernelStorage {
  typename Scorer::Storage scorer;
  alignas(16) RowSpan span;
  alignas(16) typename Sink::Storage sink;

  // The sink may go on past its storage.
  static constexpr std::size_t bytes() { return offsetof(KernelStorage, sink) + sizeof(typename Sink::Storage); }
};

template <class Scorer, class Sink>
__global__ void __launch_bounds__(Scorer::kThreads, 1)
    indexer_kernel(const __grid_constant__ KernelParams<Scorer, Sink> params) {
  auto& storage = dynamic_shared<KernelStorage<Scorer, Sink>>();
  const bool in_team = Warp::uniform_index() < Team::kWarps;
  Scorer scorer(storage.scorer, params.indexer, params.scorer);
  Sink sink(storage.sink, params.indexer, params.sink);

  if (in_team) sink.init();
  scorer.init();
  // No touch_parameters: it gains under 1% on long rows, and costs up to 10% on short ones.
  ptx::wait_for_earlier_kernels();
  if (params.yielding.is_done != nullptr && *params.yielding.is_done != 0) return;
  if (__builtin_expect(params.yielding.to_several_rows, false) && has_request_of_several_rows(params.indexer)) return;

  Share share(params.indexer, params.rows);
  if constexpr (Scorer::kThreads > Team::kThreads) {
    if (!in_team) {
      share.start();
      return scorer.load(share);
    }
  }

  params.unscored.for_each(params.rows,
                           [&](int row, auto begin, auto end) { sink.write_unscored(params.rows, row, begin, end); });

  // One warp plans for the team: every instruction that all sixteen run costs four issue slots.
  const bool plans = Warp::uniform_index() == Team::kWarps - 1;
  if (plans) share.start();
  while (true) {
    if (plans) storage.span = share.next();
    Team::sync();  // the span is written, and the last one is done with; start_row orders the next write after this
                   // read
    const RowSpan span = storage.span;
    if (span.empty()) return;
    scorer.start_row(span.row);
    sink.consume(scorer, span);
  }
}

}  // namespace kvsieve::gpu
