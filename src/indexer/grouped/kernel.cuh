// The indexer kernel of both GPU back ends for rows that share keys. A GroupScorer writes a group's scores to global
// memory, where the Epilogue tells it to.
//
// GroupScorer: kMaxSharedBytes, Params, Storage, of which the first kSpareBytes are free between calls, and
//   costs(indexer)                 on the host
//   init()                         before any global memory is touched
//   score(span, from, to, target)  writes the scores of these tiles that lie within their row's length, with -inf for
//                                  an unseen key. Syncs before and after.
//
// Share: GroupShare, for neighbouring rows that see the same keys, or PrefixShare, for any that see the same first
// keys.
//
// Epilogue: as for decode_kernel, and start(rows, plan), which tells whether there is anything for write_unscored to
// do.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

template <class Scorer, class Share, class Epilogue>
struct GroupKernelParams {
  typename Scorer::Params scorer;
  IndexerParams indexer;
  LaunchRows rows;
  RowParts unscored;
  GroupCosts costs;
  typename Epilogue::Params epilogue;
  typename Share::Params share;
};

template <class Scorer, class Share, class Epilogue>
struct GroupKernelStorage {
  typename Scorer::Storage scorer;
  typename Share::Storage share;
  typename Share::Span span;
  typename Epilogue::Storage epilogue;
};

template <class Scorer, class Share, class Epilogue>
__global__ void __launch_bounds__(Team::kThreads, 1)
    grouped_kernel(const __grid_constant__ GroupKernelParams<Scorer, Share, Epilogue> params) {
  static_assert(sizeof(typename Share::PlanStorage) <= Scorer::kSpareBytes);
  auto& storage = dynamic_shared<GroupKernelStorage<Scorer, Share, Epilogue>>();
  Scorer scorer(storage.scorer, params.indexer, params.scorer);
  Epilogue epilogue(storage.epilogue, params.indexer, params.epilogue);

  epilogue.init();
  scorer.init();
  wait_for_earlier_kernels(params);

  const Share share(storage.share, params.indexer, params.rows, params.costs, params.share);
  if (share.declines_at_once()) {
    epilogue.start(params.rows, {.is_declined = true});
    return;
  }
  const GroupPlan plan = share.plan(dynamic_shared<typename Share::PlanStorage>());
  const bool writes_unscored = epilogue.start(params.rows, plan);
  if (plan.is_declined) return;
  if (writes_unscored) {
    params.unscored.for_each(
        params.rows, [&](int row, auto begin, auto end) { epilogue.write_unscored(params.rows, row, begin, end); });
  }

  while (true) {
    Team::sync();  // the plan is made, and the last span is done with
    share.next(storage.span);
    Team::sync();  // the span is written
    if (storage.span.num_rows == 0) return;
    epilogue.consume(scorer, storage.span);
  }
}

}  // namespace kvsieve::gpu
