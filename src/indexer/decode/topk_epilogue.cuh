// Turns scores into picks as they are made. Scores collect in the block's candidate list, which is cut down to the k
// best whenever it fills, so that its cost does not depend on their order and no score matrix is ever written.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/gpu/short_rows.cuh"
#include "indexer/params.h"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/piece_merge.cuh"

namespace kvsieve::gpu {

struct TopkEpilogueParams {
  TopkParams topk;
  Exchange exchange;
  int list_capacity = 0;
  std::byte* global_lists = nullptr;  // one for each block, with ListMemory::kGlobal

  [[nodiscard]] std::int64_t unscored_width() const { return topk.unscored_width(); }
};

// With ListMemory::kShared, the list follows this in shared memory.
struct alignas(16) TopkEpilogueStorage {
  SelectStorage select;
  MergeStorage merge;
  RowPieces pieces;
};

template <ListMemory kMemory>
class TopkEpilogue {
  using List = CandidateList<kMemory>;

 public:
  using Params = TopkEpilogueParams;
  using Storage = TopkEpilogueStorage;

  __device__ TopkEpilogue(Storage& storage, const PagedParams& params, const Params& epilogue)
      : storage_(storage),
        params_(params),
        epilogue_(epilogue),
        list_(storage.select, list_memory(), epilogue.list_capacity) {}

  __device__ void init() { storage_.select.init(); }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    write_short_row(params_, epilogue_.topk, row, rows.max_unscored_length, begin, end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const RowSpan& span) {
    const int k = epilogue_.topk.k;
    const bool is_cut = !span.is_whole_row();
    RowPieces& pieces = storage_.pieces;  // read only after the sync that publishing starts with
    if (is_cut && Team::is_last_warp()) {
      pieces = RowPieces(span.row_start, tiles_of(span.length), span.share_tiles, k, list_.capacity());
    }
    if (ends_row_in_mid_stream(span)) rehearse_selection();
    const int size = collect(scorer, span, is_cut);

    const PieceMerge merge(storage_.merge, list_, epilogue_.exchange, pieces, k);
    if (is_cut && !merge.publish()) return;

    int count;
    if (span.length <= k) {
      count = list_.pick_all(is_cut ? merge.gather() : size);
    } else {
      count = is_cut ? merge.merge() : list_.pick_best(size, k).count;
    }
    if (!tags_are_positions()) return write_picks(params_, epilogue_.topk, span.row, nullptr, list_, count);
    const TableLine line = params_.table_line(span.row);
    write_picks(params_, epilogue_.topk, span.row, &line, list_, count);
  }

 private:
  __device__ void* list_memory() const {
    if constexpr (kMemory == ListMemory::kShared) return &storage_ + 1;
    return epilogue_.global_lists + blockIdx.x * candidate_list_bytes(epilogue_.list_capacity, epilogue_.topk.k);
  }

  // Whether the block's first span is the end of a row, and a long share goes on after it.
  __device__ static bool ends_row_in_mid_stream(const RowSpan& span) {
    constexpr int kLongShareTiles = 48;
    return span.share_tiles >= kLongShareTiles && span.begin_tile > 0 &&
           span.end_tile - span.begin_tile < span.share_tiles;
  }

  // In an engine, other kernels have pushed the selection's code out of every cache. Fetching it while keys saturate
  // the memory holds a block up for 20 us, so it is fetched now, while the block's first keys are on their way.
  __device__ void rehearse_selection() const {
    list_.entries().set(Team::thread(), static_cast<float>(Team::thread()), -1);
    list_.pick_best(Team::kThreads, 1);
  }

  // Candidates carry their slot, which saves a read of the table at the very end, unless positions are asked for.
  __device__ bool tags_are_positions() const { return epilogue_.topk.positions.data != nullptr; }

  // Scores the span into the list and returns the list's size: for a piece, the one that RowPieces expects.
  template <class Scorer>
  __device__ int collect(Scorer& scorer, const RowSpan& span, bool is_cut) {
    const int k = epilogue_.topk.k;
    const bool has_tail = is_cut && (span.end_tile - span.begin_tile) * kTileKeys > max_piece_size(k);
    const int tail_tile = has_tail ? span.end_tile - kTailTiles : span.end_tile;
    const bool keeps_nan = span.length <= k;

    int size = 0;
    for (int tile = span.begin_tile;;) {
      const int stop =
          lesser(tile < tail_tile ? tail_tile : span.end_tile, tile + (list_.capacity() - size) / kTileKeys);
      const int shift = size - tile * kTileKeys;
      scorer.score(span, tile, stop, [&](int position, int slot, float score) {
        const int tag = tags_are_positions() && slot >= 0 ? position : slot;
        list_.entries().set(position + shift, keeps_nan ? score : fmaxf(score, -INFINITY), tag);
      });
      size += (stop - tile) * kTileKeys;
      if (stop == span.end_tile) return size;

      const int count = list_.pick_best(size, k).count;
      size = round_up(k, 4);
      list_.keep_picks(count, size);
      tile = stop;
    }
  }

  Storage& storage_;
  const PagedParams& params_;
  const Params& epilogue_;
  List list_;
};

}  // namespace kvsieve::gpu
