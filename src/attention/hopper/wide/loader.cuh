// The warpgroup that fills the ring, and whose first warp finds the items.
#pragma once

#include "attention/hopper/wide/storage.cuh"

namespace kvsieve::hopper::wide {

template <class Launch>
class Loader {
  using Shared = Storage<Launch>;

 public:
  __device__ Loader(Shared& storage, const Launch& params, const KeyRuns& runs)
      : storage_(storage), params_(params), runs_(runs) {}

  __device__ void run() {
    storage_.jobs.for_each([&](const gpu::WorkItem& item, unsigned index) {
      KeyFeed<Launch> feed(params_, runs_, item, rows_, item.first_key);
      load_latent(KeyRows{query(item)}, item);
      cursor_.advance();
      for_tiles(item, cursor_, [&](int position) {
        const KeyRows keys = feed.take(position);
        load_latent(keys, item);
        load_rope(keys, item, position == item.first_key);
      });
      if (rows_.first() == 0) storage_.jobs.find_next(params_, index);
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

 private:
  __device__ const std::uint16_t* query(const gpu::WorkItem& item) const {
    const std::uint16_t* latent = query_vector(params_, params_.queries.latent, item, rows_.looked_up());
    const std::uint16_t* rope = query_vector(params_, params_.queries.rope, item, rows_.looked_up());
    return WarpRows::looks_up_rest() ? rope : latent;
  }

  __device__ auto is_read_once(const gpu::WorkItem& item) const {
    return [&] { return gpu::is_read_once<Shared::kTileQueries>(params_, item); };
  }

  __device__ void load_latent(const KeyRows& source, const gpu::WorkItem& item) const {
    typename Shared::Stage& stage = storage_.stages[cursor_.stage];
    stage.read.wait(cursor_.parity ^ 1);
    if (gpu::kIsUnion<Launch>) stage.octets.set(rows_, source.octets);
    source.start_panels<true, false>(storage_.tiles[cursor_.stage], rows_, runs_, is_read_once(item), stage.landed,
                                     &stage.seen);
  }

  __device__ void load_rope(const KeyRows& keys, const gpu::WorkItem& item, bool is_first) {
    rope_parity_ ^= 1;
    storage_.rope_read.wait(rope_parity_);
    if (is_first) rows_.start_loading<1, true>(storage_.last_queries, query(item), kLatentPanels - 1);
    keys.start_panels<false, true>(storage_.rope, rows_, runs_, is_read_once(item), storage_.rope_landed, nullptr);
  }

  Shared& storage_;
  const Launch& params_;
  const KeyRuns& runs_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
  int rope_parity_ = 0;
};

}  // namespace kvsieve::hopper::wide
