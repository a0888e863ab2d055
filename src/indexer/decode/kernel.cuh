// The decode kernel of both GPU back ends. A Scorer turns tiles of keys into scores, and an Epilogue takes them.
//
// Scorer: kBackend, kThreads, kMaxSharedBytes, kLeastSharedBytes (of any card that it serves), Params, Storage, and
//   init()                       by all threads, before any global memory is touched
//   load(share)                  by the threads past the team, if it has any
//   start_row(row)               by the team, once it is done with the last row; syncs
//   score(span, from, to, take)  by the team; calls take(position, slot, score) once for each position of these tiles,
//                                with slot -1 and score -inf for an unseen key. Tiles are asked for in order.
#pragma once

#include <cstddef>

#include "cuda/launch.cuh"
#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// When decode_kernel leaves its rows to grouped_kernel.
struct Yielding {
  const int* is_done = nullptr;  // optional: not 0 if that kernel has taken them
  bool to_several_rows = false;  // if some request has several rows
};

template <class Scorer, class Epilogue>
struct KernelParams {
  typename Scorer::Params scorer;
  PagedParams indexer;
  LaunchRows rows;
  Yielding yielding;
  RowParts unscored;
  typename Epilogue::Params epilogue;
};

template <class Scorer, class Epilogue>
struct KernelStorage {
  typename Scorer::Storage scorer;
  alignas(16) RowSpan span;
  DecodePlan plan;
  alignas(16) typename Epilogue::Storage epilogue;

  // The epilogue may go on past its storage.
  static constexpr std::size_t bytes() {
    return offsetof(KernelStorage, epilogue) + sizeof(typename Epilogue::Storage);
  }
};

template <class Scorer, class Epilogue>
__global__ void __launch_bounds__(Scorer::kThreads, 1)
    decode_kernel(const __grid_constant__ KernelParams<Scorer, Epilogue> params) {
  auto& storage = dynamic_shared<KernelStorage<Scorer, Epilogue>>();
  const bool in_team = Warp::uniform_index() < Team::kWarps;
  Scorer scorer(storage.scorer, params.indexer, params.scorer);
  Epilogue epilogue(storage.epilogue, params.indexer, params.epilogue);

  if (in_team) epilogue.init();
  scorer.init();
  // No touch_parameters: it gains under 1% on long rows, and costs up to 10% on short ones.
  wait_for_earlier_kernels();
  if (params.yielding.is_done != nullptr && *params.yielding.is_done != 0) return;
  if (__builtin_expect(params.yielding.to_several_rows, false) && has_request_of_several_rows(params.indexer)) return;

  Share share(params.indexer, params.rows);
  if constexpr (Scorer::kThreads > Team::kThreads) {
    if (!in_team) {
      share.start();
      return scorer.load(share);
    }
  }

  // One warp plans for the team: every instruction that all sixteen run costs four issue slots.
  const bool plans = Warp::uniform_index() == Team::kWarps - 1;
  if (plans) {
    share.start();
    storage.span = share.next();
    storage.plan = share.plan();
    epilogue.announce(share.plan());
  }
  params.unscored.for_each(
      params.rows, [&](int row, auto begin, auto end) { epilogue.write_unscored(params.rows, row, begin, end); });
  Team::sync();  // the span is written

  RowSpan span = storage.span;
  if (!span.empty()) scorer.start_row(span.row);  // its sync orders the next write of the span after this read
  epilogue.start(storage.plan);
  while (!span.empty()) {
    epilogue.consume(scorer, span);
    if (plans && !span.ends_share) storage.span = share.next();
    Team::sync();  // the span is done with, and the next is written
    if (span.ends_share) break;
    span = storage.span;
    if (!span.empty()) scorer.start_row(span.row);
  }
  epilogue.finish();
}

}  // namespace kvsieve::gpu
