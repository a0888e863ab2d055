// Exact top-k of a row whose pieces are in several blocks, with no block ever waiting for another.
//
// Each block publishes a shortlist of its piece's best candidates, and the whole piece behind it. The last to arrive
// selects among the shortlists. A piece that lost even one shortlisted candidate has nothing better to give, so when
// picks are spread over the row that one selection is the answer. Otherwise the most promising of the pieces whose
// shortlists were all picked are reopened, and the selection is repeated.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/portability.h"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/row_pieces.cuh"
#include "select/warp_filter.cuh"

namespace kvsieve::gpu {

struct MergeStorage {
  // Where a piece's candidates come from when the list is built anew, and where they go.
  struct alignas(16) Move {
    int source;  // among the stored picks, or kWholePiece
    int target;
    int size;
  };
  static constexpr int kWholePiece = -1;

  alignas(16) int priorities[kMaxBlocks];
  alignas(16) int reopened_sizes[kMaxBlocks];
  Move moves[kMaxBlocks];
  Team::ScanStorage scan;
};

// Every method is called by the whole team. The list holds at least k + max_piece_size(k) entries, and all shortlists.
template <class List>
class PieceMerge {
 public:
  __device__ PieceMerge(MergeStorage& storage, const List& list, const Exchange& exchange, const RowPieces& row, int k)
      : storage_(storage), list_(list), exchange_(exchange), row_(row), k_(k) {}

  // Hands over the piece that the list holds. Returns true in the block that arrives last, which must merge.
  __device__ bool publish() const {
    Team::sync();  // the list is written
    const int piece = static_cast<int>(blockIdx.x) - row_.first_block();
    const int size = row_.size(piece);
    const int offered = row_.offered(piece);
    const Candidates shortlist = exchange_.shortlists(row_).from(row_.offered_before(piece));
    if (offered == size || row_.withholds(piece, k_)) {
      store(offered == size ? shortlist : exchange_.whole_piece(row_, piece), size);
    }
    if (offered < size) {
      const Selection best = list_.pick_best(size, offered);
      list_.store_picks(shortlist, best.count, offered);
      if (Team::thread() == 0) *exchange_.cutoff(row_, piece) = best.threshold;
    }

    // Release: the barrier orders the team's stores before the count. Acquire: the second one orders the last block's
    // loads after it. The count wraps to 0, which leaves it clean.
    Team::sync();
    const auto last = static_cast<std::uint32_t>(row_.count() - 1);
    return Team::sync_any(Team::thread() == 0 && ptx::increment_wrapping(exchange_.arrivals(row_), last) == last);
  }

  // Fills the list with a row whose pieces all fit their shortlists, and returns its size.
  __device__ int gather() const {
    start_gathering();
    ptx::wait_copies<0>();
    return row_.total_offered();
  }

  // Leaves the row's picks in the list and returns their number.
  __device__ int merge() const {
    start_gathering();
    int size = row_.total_offered();

    // Thread p follows piece p: where its candidates are in the list, and whether it may have better ones.
    const int piece = Team::thread();
    const bool has_piece = piece < row_.count();
    int begin = has_piece ? row_.offered_before(piece) : size;
    int end = has_piece ? begin + row_.offered(piece) : size;
    float cutoff = has_piece && row_.withholds(piece, k_) ? *exchange_.cutoff(row_, piece) : -INFINITY;

    ptx::wait_copies<1>();  // the scores; the tags land during the selection
    while (true) {
      const Selection best = list_.pick_best(size, k_);
      ptx::wait_copies<0>();
      if (!Team::sync_any(cutoff > -INFINITY && cutoff >= best.threshold)) return best.count;

      const int shortlisted = end - begin;
      if (has_piece) count_picks_before(begin, end, best.count);
      if (end - begin < shortlisted) cutoff = -INFINITY;
      const int priority = cutoff > -INFINITY ? priority_of(piece, cutoff) : kClosed;
      if (piece < kMaxBlocks) {
        storage_.priorities[piece] = priority;
        storage_.reopened_sizes[piece] = row_.size(piece);
      }
      if (!Team::sync_any(cutoff > -INFINITY)) return best.count;

      // The picks wait in global memory while the list is built anew.
      list_.store_picks(exchange_.shortlists(row_), best.count, best.count);
      const float bound = best.count == k_ ? best.threshold : -INFINITY;
      if (row_.largest_size() > kMaxUnfilteredSize) count_reopened(bound);
      const bool reopen = cutoff > -INFINITY && size_through(priority) <= list_.capacity() - k_;
      const int new_size = reopen ? storage_.reopened_sizes[piece] : end - begin;
      const Team::Scan scan = Team::exclusive_sum(storage_.scan, new_size);
      if (has_piece) storage_.moves[piece] = {reopen ? MergeStorage::kWholePiece : begin, scan.before, new_size};
      if (reopen) cutoff = -INFINITY;
      begin = scan.before;
      end = begin + new_size;
      size = scan.total;

      Team::sync();  // the picks are stored, and the moves written
      load_moves(bound);
    }
  }

 private:
  static constexpr int kClosed = INT32_MIN;  // the priority of a piece that has nothing more to give

  // Larger pieces bring only their candidates that reach the threshold, so that more of them fit in a round.
  static constexpr int kMaxUnfilteredSize = 512;

  __device__ void store(Candidates target, int size) const {
    const Candidates& entries = list_.entries();
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < size; i += 4 * Team::kThreads) {
      target.set_four(i, *reinterpret_cast<const float4*>(entries.scores + i),
                      *reinterpret_cast<const int4*>(entries.tags + i));
    }
  }

  // Two groups of copies: the scores, then the tags.
  __device__ void start_gathering() const {
    const Candidates shortlists = exchange_.shortlists(row_);
    const auto load = [&](void* target, const void* source) {
      List::template start_loading<Team::kThreads>(static_cast<int4*>(target), static_cast<const int4*>(source),
                                                   row_.total_offered() >> 2, Team::thread());
      ptx::commit_copies();
    };
    load(list_.entries().scores, shortlists.scores);
    load(list_.entries().tags, shortlists.tags);
  }

  // Replaces two indices into the list by the number of picks before each.
  __device__ void count_picks_before(int& first, int& second, int num_picks) const {
    const auto search = [&](int& count, int step, int index) {
      const int last = lesser(count + step, num_picks) - 1;
      if (list_.picks()[last] < index) count = last + 1;
    };
    int counts[2] = {0, 0};
#pragma unroll 1
    for (int step = num_picks > 0 ? 1 << (31 - __clz(num_picks)) : 0; step > 0; step >>= 1) {
      search(counts[0], step, first);
      search(counts[1], step, second);
    }
    first = counts[0];
    second = counts[1];
  }

  // Pieces are reopened best cutoff first, which raises the threshold soonest and so rules out most of the others.
  // The order only affects the time, so the cutoff's last bits can give way to the piece.
  __device__ static int priority_of(int piece, float cutoff) {
    static_assert(kMaxBlocks <= 256);
    return (score_order(cutoff) | 255) - piece;
  }

  __device__ WarpFilter filter(int piece, float bound) const {
    return {exchange_.whole_piece(row_, piece), row_.size(piece), bound};
  }

  __device__ void count_reopened(float bound) const {
#pragma unroll 1
    for (int piece = Warp::index(); piece < row_.count(); piece += Team::kWarps) {
      if (storage_.priorities[piece] != kClosed) storage_.reopened_sizes[piece] = filter(piece, bound).count();
    }
    Team::sync();  // the sizes are written
  }

  // The room that it takes to reopen all pieces down to this priority.
  __device__ int size_through(int priority) const {
    int size = 0;
#pragma unroll 2
    for (int first = 0; first < row_.count(); first += 4) {
      const int4 others = *reinterpret_cast<const int4*>(storage_.priorities + first);
      const int4 sizes = *reinterpret_cast<const int4*>(storage_.reopened_sizes + first);
      size += (others.x >= priority ? sizes.x : 0) + (others.y >= priority ? sizes.y : 0) +
              (others.z >= priority ? sizes.z : 0) + (others.w >= priority ? sizes.w : 0);
    }
    return size;
  }

  // A warp loads one piece at a time.
  __device__ void load_moves(float bound) const {
    const Candidates stored = exchange_.shortlists(row_);
#pragma unroll 1
    for (int piece = Warp::index(); piece < row_.count(); piece += Team::kWarps) {
      const MergeStorage::Move move = storage_.moves[piece];
      if (move.size == 0) continue;
      const Candidates target = list_.entries().from(move.target);
      const bool reopens = move.source == MergeStorage::kWholePiece;
      if (reopens && move.size < row_.size(piece)) {
        filter(piece, bound).template start_loading<List>(target);
        continue;
      }
      const Candidates source = reopens ? exchange_.whole_piece(row_, piece) : stored.from(move.source);
      List::template start_loading<Warp::kThreads>(target.scores, source.scores, move.size, Warp::lane());
      List::template start_loading<Warp::kThreads>(target.tags, source.tags, move.size, Warp::lane());
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  MergeStorage& storage_;
  const List& list_;
  const Exchange& exchange_;
  const RowPieces& row_;
  int k_;
};

}  // namespace kvsieve::gpu
