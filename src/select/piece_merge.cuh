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
#include "kvsieve/limits.h"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/row_pieces.cuh"
#include "select/score_filter.cuh"

namespace kvsieve::gpu {

struct MergeStorage {
  // Where a piece's picks go when the list is built anew.
  struct alignas(16) Move {
    int source;  // among the picks
    int target;
    int size;  // 0 if the piece is reopened
  };
  Move moves[kMaxBlocks];

  // The pieces that may have better candidates, in position order.
  int open_pieces[kMaxBlocks];
  alignas(16) int priorities[kMaxBlocks];
  alignas(16) int open_sizes[kMaxBlocks];  // their candidates that reach the threshold; 0 past the last piece
  int moved_before[kMaxBlocks];            // the picks that move to before them, or -1 if they wait for a later round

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
      const bool is_open = cutoff > -INFINITY;
      const Team::Scan open = Team::exclusive_sum(storage_.scan, is_open);
      if (open.total == 0) return best.count;

      const int priority = priority_of(piece, cutoff);
      if (is_open) {
        storage_.open_pieces[open.before] = piece;
        storage_.priorities[open.before] = priority;
      }
      if (piece < kMaxBlocks) storage_.open_sizes[piece] = 0;
      // The picks wait in global memory while the list is built anew.
      list_.store_picks(exchange_.shortlists(row_), best.count, best.count);
      std::uint32_t masks[kMaxFilterPasses];
      filter_open_pieces(open.total, best.count == k_ ? best.threshold : -INFINITY, masks);

      const bool reopen = is_open && size_through(priority, open.total) <= room();
      const int moved = reopen ? 0 : end - begin;
      const int added = reopen ? storage_.open_sizes[open.before] : 0;
      const Team::Scan scan = Team::exclusive_sum(storage_.scan, moved | added << 16);
      const int target = (scan.before & 0xffff) + (scan.before >> 16);
      if (has_piece) storage_.moves[piece] = {begin, target, moved};
      if (is_open) storage_.moved_before[open.before] = reopen ? scan.before & 0xffff : -1;
      if (reopen) cutoff = -INFINITY;
      begin = target;
      end = begin + moved + added;
      size = (scan.total & 0xffff) + (scan.total >> 16);

      name_sources(open.total, masks);
      load_sources(size);
    }
  }

 private:
  static constexpr int kMaxFilterPasses =
      ceil_div(kMaxBlocks * ceil_div(max_piece_size(kMaxK), ScoreFilter::kRunScores), ScoreFilter::kTeamRuns);

  // After a trend or a run of ties, the best few pieces rule out the rest, and more would only slow the selection.
  static constexpr int kRoundSize = 6144;

  __device__ int room() const { return lesser(list_.capacity() - k_, greater(kRoundSize, max_piece_size(k_))); }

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

  // A run of an open piece's candidates. Past the last piece it is empty.
  struct Run {
    int rank;   // among the open pieces
    int first;  // counted from the start of the row's first piece
    int size;
  };

  __device__ int runs_per_piece() const { return ceil_div<unsigned>(row_.largest_size(), ScoreFilter::kRunScores); }
  __device__ int num_passes(int num_open) const {
    return ceil_div<unsigned>(num_open * runs_per_piece(), ScoreFilter::kTeamRuns);
  }

  __device__ Run run_of(int pass, int num_open) const {
    const unsigned index = pass * ScoreFilter::kTeamRuns + ScoreFilter::run();
    const int rank = static_cast<int>(index / runs_per_piece());
    if (rank >= num_open) return {0, 0, 0};
    const int piece = storage_.open_pieces[rank];
    const int skipped = static_cast<int>(index % runs_per_piece()) * ScoreFilter::kRunScores;
    return {rank, exchange_.piece_distance(piece) + skipped, row_.size(piece) - skipped};
  }

  // Marks and counts the candidates that reach the bound.
  __device__ void filter_open_pieces(int num_open, float bound, std::uint32_t* masks) const {
    Team::sync();  // the open pieces are listed
#pragma unroll 1
    for (int pass = 0; pass < num_passes(num_open); ++pass) {
      const Run run = run_of(pass, num_open);
      masks[pass] = ScoreFilter::passing(exchange_.whole_piece(row_, 0).scores + run.first, run.size, bound);
      int count = __popc(masks[pass]);
#pragma unroll
      for (int distance = 1; distance < ScoreFilter::kLanes; distance *= 2) {
        count += __shfl_xor_sync(Warp::kAll, count, distance);
      }
      if (ScoreFilter::lane() == 0) atomicAdd(storage_.open_sizes + run.rank, count);
    }
    Team::sync();  // the sizes are complete, and the picks stored
  }

  // The room that it takes to reopen all pieces down to this priority.
  __device__ int size_through(int priority, int num_open) const {
    int size = 0;
#pragma unroll 2
    for (int first = 0; first < num_open; first += 4) {
      const int4 others = *reinterpret_cast<const int4*>(storage_.priorities + first);
      const int4 sizes = *reinterpret_cast<const int4*>(storage_.open_sizes + first);
      size += (others.x >= priority ? sizes.x : 0) + (others.y >= priority ? sizes.y : 0) +
              (others.z >= priority ? sizes.z : 0) + (others.w >= priority ? sizes.w : 0);
    }
    return size;
  }

  // Sets each tag of the new list to where its candidate is: an index as in Run, or the complement of one into the
  // picks.
  __device__ void name_sources(int num_open, const std::uint32_t* masks) const {
    int* sources = list_.entries().tags;
    int added = 0;
#pragma unroll 1
    for (int pass = 0; pass < num_passes(num_open); ++pass) {
      Team::sync();  // the moves are written, and the last scan is read
      const Run run = run_of(pass, num_open);
      const int moved = storage_.moved_before[run.rank];
      const std::uint32_t mask = moved >= 0 ? masks[pass] : 0;
      const Team::Scan scan = Team::exclusive_sum(storage_.scan, __popc(mask));
      ScoreFilter::write_indices(mask, run.first + ScoreFilter::kOwnScores * ScoreFilter::lane(),
                                 sources + moved + added + scan.before);
      added += scan.total;
    }
#pragma unroll 1
    for (int piece = ScoreFilter::run(); piece < row_.count(); piece += ScoreFilter::kTeamRuns) {
      const MergeStorage::Move move = storage_.moves[piece];
#pragma unroll 2
      for (int i = ScoreFilter::lane(); i < move.size; i += ScoreFilter::kLanes) {
        sources[move.target + i] = ~(move.source + i);
      }
    }
  }

  __device__ void load_sources(int size) const {
    const Candidates& entries = list_.entries();
    const Candidates pieces = exchange_.whole_piece(row_, 0);
    const Candidates picks = exchange_.shortlists(row_);
    Team::sync();  // the sources are named
#pragma unroll 2
    for (int i = Team::thread(); i < size; i += Team::kThreads) {
      const int index = entries.tags[i];
      const Candidates source = index >= 0 ? pieces.from(index) : picks.from(~index);
      List::start_loading(entries.scores + i, source.scores);
      List::start_loading(entries.tags + i, source.tags);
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
