// The warpgroup that fills the ring, and whose first warp finds the items.
#pragma once

#include "attention/hopper/narrow/storage.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared, class Launch>
__device__ __forceinline__ void load_tiles(Shared& storage, const Launch& params, const KeyRuns& runs) {
  const WarpRows rows;
  typename Shared::Cursor cursor;
  storage.jobs.for_each([&](const gpu::WorkItem& item, unsigned index) {
    if (index == 0) gpu::wait_for_earlier_kernels();
    KeyFeed<Launch> feed(params, runs, item, rows, item.first_key);
    const auto is_read_once = [&] { return gpu::is_read_once<Shared::kTileQueries>(params, item); };
    for_tiles(item, cursor, [&](int position) {
      const KeyRows source = feed.take(position);
      typename Shared::Stage& stage = storage.stages[cursor.stage];
      stage.summed.wait(cursor.parity ^ 1);
      if (gpu::kIsUnion<Launch>) stage.octets.set(rows, source.octets);
      source.start_loading(storage.tiles[cursor.stage], rows, runs, is_read_once, stage.landed, stage.seen);
    });
    if (rows.first() == 0) storage.jobs.find_next(params, index);
  });
  ptx::commit_copies();
  ptx::wait_copies<0>();  // a thread must not exit with copies in flight
}

}  // namespace kvsieve::hopper::narrow
