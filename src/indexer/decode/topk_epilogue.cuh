// Turns scores into picks as they are made. Scores collect in the block's candidate list and are counted into its
// histogram. The list is cut down to the k best whenever it fills, so no score matrix is ever written.
//
// A whole row is selected at once. A share has at most two pieces of cut rows, its first span and its last. They wait
// in the list until the share ends, and are then selected together with the rows' other pieces. If all rows are
// short, such pieces are posted instead.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/team.cuh"
#include "indexer/candidates/maxima.cuh"
#include "indexer/decode/posted_row.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/gpu/outputs.cuh"
#include "indexer/gpu/short_rows.cuh"
#include "indexer/params.h"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/joint_select.cuh"

namespace kvsieve::gpu {

class TopkEpilogue {
  using Joint = JointSelect<2>;

  // The list is cut down so many tiles before a span ends, if it holds them, which lets the block catch up again. It
  // always holds the second number.
  static constexpr int kLeadTiles = 48;
  static constexpr int kTailTiles = 12;

 public:
  struct Params {
    TopkParams topk;
    Exchange exchange;
    LaunchRows rows;
    int list_capacity = 0;
    DecodeMaxima maxima;

    [[nodiscard]] std::int64_t unscored_width() const { return topk.unscored_width(); }
  };

  // The list follows this in shared memory.
  struct alignas(16) Storage {
    PieceStorage pieces[2];
    int rows[2];
  };

  static constexpr int capacity_in(std::size_t bytes, int k) {
    return lesser(CandidateList::capacity_in(bytes, k), int{Joint::kMaxSize});
  }

  // For a piece that waits, and another with its tail.
  static constexpr bool serves(std::size_t bytes, int k) {
    return capacity_in(bytes, k) >= 2 * round_up(k, 4) + kTailTiles * kTileKeys &&
           capacity_in(bytes, k) >= min_stream_capacity(k);
  }

  __device__ TopkEpilogue(Storage& storage, const PagedParams& params, const Params& epilogue)
      : storage_(storage), params_(params), epilogue_(epilogue) {}

  __device__ void init() {
    for (PieceStorage& piece : storage_.pieces) piece.init();
  }

  // By one warp. The blocks with a share, which are the first, answer the roll call.
  __device__ void announce(const DecodePlan& plan) const {
    if (blockIdx.x * plan.share_tiles < plan.total_tiles) roll_call().answer();
  }

  // Blocks that post need the roll call's result sooner.
  __device__ void start(const DecodePlan& plan) {
    posts_ = Warp::uniform(plan.total_tiles <= kMaxPostedTiles &&
                           plan.max_row_tiles <= lesser(kMaxPostedRowTiles, epilogue_.list_capacity / kTileKeys));
    if (Warp::uniform_index() != Joint::kAnsweringWarp || blockIdx.x * plan.share_tiles >= plan.total_tiles) return;
    busy_blocks_ = ceil_div<unsigned>(plan.total_tiles, plan.share_tiles);
    if (!posts_) return;
    is_called_off_ = !roll_call().is_complete();
    busy_blocks_ = 0;
    Warp::rejoin();
  }

  __device__ void write_unscored(const LaunchRows& rows, int row, int begin, int end) const {
    write_short_row(params_, epilogue_.topk, row, rows.max_unscored_length, begin, end);
  }

  template <class Scorer>
  __device__ void consume(Scorer& scorer, const RowSpan& span) {
    const bool selects = span.length > k();
    const bool is_cut = selects && !span.is_whole_row();
    if (is_cut && posts_) return post(scorer, span);
    if (is_cut) prepare_piece(span);
    if (selects_in_mid_stream(span)) rehearse_selection();
    if (waiting_size_ > round_up(k(), 4) && waiting_size_ + span.num_keys() > epilogue_.list_capacity) {
      waiting_size_ = cut_down(whole_list(), waiting_size_);
    }

    const CandidateList list = whole_list().after(waiting_size_, storage_.pieces[num_pieces_].select);
    const int size = collect(scorer, span, list, selects);
    if (!selects) {
      Output::write_short(output(), span, list);
    } else if (!is_cut) {
      output().write_row(span.row, list, list.pick_best(size, k(), 0).count);
    } else if (num_pieces_++ == 0) {
      waiting_size_ = size;
    } else if (Team::thread() == 0) {
      storage_.pieces[1].size = size;
    }
    if (Team::thread() == 0) storage_.pieces[0].size = waiting_size_;
  }

  // The team has synced since the last span.
  __device__ void finish() const {
    if (num_pieces_ > 0) {
      Joint(storage_.pieces, num_pieces_, whole_list(), epilogue_.exchange, k()).run(roll_call(), output());
    } else if (busy_blocks_ > 0) {
      roll_call().is_complete();
    }
  }

 private:
  // Where picks go. Candidates carry their slot, which saves a read of the table at the very end, unless positions are
  // asked for.
  struct Output {
    const PagedParams& params;
    const Params& epilogue;
    Storage& storage;

    __device__ static bool needs_all() { return false; }
    __device__ bool tags_are_positions() const { return epilogue.topk.positions.data != nullptr; }
    __device__ bool is_plain() const { return !tags_are_positions() && epilogue.topk.scores.data == nullptr; }
    __device__ CandidateList whole_list() const {
      return {storage.pieces[0].select, &storage + 1, epilogue.list_capacity};
    }

    template <bool kIsPlain>
    __device__ auto of(int piece) const {
      const int row = storage.rows[piece];
      if constexpr (kIsPlain) {
        return [slots = epilogue.topk.slots.row(row), tags = whole_list().entries().tags](int entry, int index) {
          slots[entry] = index >= 0 ? tags[index] : -1;
        };
      } else {
        const TableLine line = params.table_line(row);
        return PickWriter(params, epilogue.topk, row, tags_are_positions() ? &line : nullptr, whole_list().entries());
      }
    }

    __device__ void write(int piece, int count) const { write_any(*this, storage.rows[piece], whole_list(), count); }

    __device__ void write_row(int row, const CandidateList& list, int count) const {
      if (!takes_four_slots(epilogue.topk, row)) return write_any(*this, row, list, count);
      write_four_slots(epilogue.topk, row, list, count, [](int slot) { return slot; });
    }

    __device__ __noinline__ static void write_any(Output output, int row, CandidateList list, int count) {
      const TableLine line = output.params.table_line(row);
      write_each(output.params, output.epilogue.topk, row, output.tags_are_positions() ? &line : nullptr, list, count);
    }

    __device__ __noinline__ static void write_short(Output output, RowSpan span, CandidateList list) {
      write_scored_short_row(output.params, output.epilogue.topk, span.row, span.length,
                             output.params.table_line(span.row), list.entries().scores, span.begin_tile * kTileKeys,
                             span.end_position(), list.storage().scans[0]);
    }
  };

  __device__ Output output() const { return {params_, epilogue_, storage_}; }
  __device__ int k() const { return epilogue_.topk.k; }
  __device__ RollCall roll_call() const { return epilogue_.exchange.roll_call(busy_blocks_); }
  __device__ CandidateList whole_list() const { return output().whole_list(); }

  // The row's first piece, which ends its share, selects. If the blocks may not wait, the last to finish does.
  template <class Scorer>
  __device__ void post(Scorer& scorer, const RowSpan& span) const {
    const PostedRow posted(params_, epilogue_.exchange, span);
    bool selects = span.begin_tile == 0;
    int* const run_slots = storage_.pieces[1].select.finalists;
    if (selects && Team::thread() == Team::kThreads - 1) posted.prefetch();
    scorer.score(span, span.begin_tile, span.end_tile,
                 [&](int position, int /*slot*/, float score) { posted.post(position, pickable(score)); });
    if (selects) posted.look_up(run_slots);
    if (__builtin_expect(Warp::uniform(Team::sync_any(is_called_off_)), 0)) {
      posted.look_up(run_slots);
      selects = Team::arrives_last(epilogue_.exchange.arrivals(span.first_block()), span.num_pieces());
    }
    if (!Warp::uniform(selects)) return;
    posted.select(epilogue_.topk, whole_list(), run_slots);
    epilogue_.maxima.take(span, 0, posted.size(), whole_list().entries().scores);
  }

  // By two of the warps that get the last of the span's first tiles.
  //
  // A block is the first block of at most one cut row, which therefore names the row's slot, unless the rows are so few
  // that their own numbers do: fewer slots are sooner cleared. It has at most two pieces: the first of that row, and a
  // later one of an earlier row.
  __device__ void prepare_piece(const RowSpan& span) const {
    const int warp = Warp::uniform_index();
    if (warp < Team::kWarps - 2) return;
    const int first_block = span.first_block();
    const int index = static_cast<int>(blockIdx.x) - first_block;
    const LaunchRows& rows = epilogue_.rows;
    const int slot = rows.end - rows.begin <= gridDim.x ? span.row - rows.begin : first_block;
    if (warp == Team::kWarps - 2) {
      if (span.end_tile < tiles_of(span.length)) return;
      epilogue_.exchange.mail(slot).clear(index + 1);
      return __threadfence();
    }
    if (index == 0 && Warp::lane() == 0) ptx::prefetch_to_l2(&epilogue_.exchange.bins(slot, 0), sizeof(RowBins));
    storage_.rows[num_pieces_] = span.row;
    storage_.pieces[num_pieces_].piece = {index, span.num_pieces(), slot, 2 * first_block + 1,
                                          lesser(span.share_tiles, tiles_of(k())) * kTileKeys};
  }

  // Whether this is the block's first span, and a selection is likely before a long share ends.
  __device__ bool selects_in_mid_stream(const RowSpan& span) const {
    constexpr int kLongShareTiles = 48;
    return span.share_tiles >= kLongShareTiles && span.begin_tile > 0 &&
           (span.end_tile - span.begin_tile < span.share_tiles || span.num_keys() > epilogue_.list_capacity);
  }

  // In an engine, other kernels have pushed the selection's code out of every cache. Fetching it while keys saturate
  // the memory holds a block up for 20 us, so it is fetched now, while the block's first keys are on their way.
  __device__ void rehearse_selection() const {
    whole_list().add(Team::thread(), static_cast<float>(Team::thread()), -1);
    whole_list().pick_best(Team::kThreads, 1, 0);
  }

  __device__ int cut_down(const CandidateList& list, int size) const {
    return Warp::uniform(list.keep_picks<true>(list.pick_best(size, k(), 0).count));
  }

  // Warp::held for an address in shared memory.
  template <class T>
  __device__ static T* held(T* shared) {
    return static_cast<T*>(__cvta_shared_to_generic(Warp::held(ptx::shared_address(shared))));
  }

  // Scores the span into the list and returns the list's size. Unless it `selects`, they are only written there.
  template <class Scorer>
  __device__ int collect(Scorer& scorer, const RowSpan& span, const CandidateList& list, bool selects) const {
    // The first piece leaves room for a tail, so that a short span after it needs no cut at the share's very end.
    const int capacity = list.capacity() - (num_pieces_ == 0 ? kTailTiles * kTileKeys : 0);
    int size = 0;
    for (int tile = span.begin_tile;;) {
      const int room = (capacity - size) / kTileKeys;
      const int left = span.end_tile - tile;
      const int stop =
          tile +
          (left <= room ? left : lesser(room, greater(left - lesser(kLeadTiles, (capacity - k()) / kTileKeys - 1), 1)));
      const int shift = Warp::held(size - tile * kTileKeys);
      const Candidates entries{held(list.entries().scores), held(list.entries().tags)};
      int* const histogram = held(list.storage().histogram);
      const float least = Warp::held(selects ? -INFINITY : NAN);  // which keeps a NaN
      scorer.score(span, tile, stop, [&](int position, int slot, float score) {
        score = fmaxf(score, least);
        entries.set(position + shift, score, output().tags_are_positions() && slot >= 0 ? position : slot);
        FixedBins::count(histogram, score, least == least);
      });
      epilogue_.maxima.take(span, tile * kTileKeys, stop * kTileKeys, list.entries().scores + size);
      size += (stop - tile) * kTileKeys;
      if (stop == span.end_tile) return size;
      size = cut_down(list, size);
      tile = stop;
    }
  }

  Storage& storage_;
  const PagedParams& params_;
  const Params& epilogue_;
  bool posts_ = false;
  int num_pieces_ = 0;
  int waiting_size_ = 0;        // of the first piece
  int busy_blocks_ = 0;         // in the warp that answers the roll call, if this block is one of them
  bool is_called_off_ = false;  // in that warp
};

}  // namespace kvsieve::gpu
