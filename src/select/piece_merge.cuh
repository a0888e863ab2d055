// Exact top-k of a row whose pieces are in several blocks, with no block ever waiting for another.
//
// Each block publishes a shortlist of its piece's best candidates, and the whole piece behind it. The last to arrive
// selects among the shortlists. A piece that lost even one shortlisted candidate has nothing better to give, so when
// picks are spread over the row that one selection is the answer. Otherwise the most promising of the pieces whose
// shortlists were all picked are read whole, and the selection is repeated.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/portability.h"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/row_pieces.cuh"

namespace kvsieve::gpu {

struct MergeStorage {
  static constexpr int kMaxSplices = 32;

  // A piece whose shortlist, at old_begin .. old_end of the list, gives way to all its candidates.
  struct Splice {
    int piece;
    int old_begin;
    int old_end;
    int new_begin;
    int new_end;
  };

  alignas(16) float cutoffs[kMaxBlocks];
  Splice splices[kMaxSplices];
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
      list_.for_four_picks(best.count, offered,
                           [&](int i, float4 scores, int4 tags) { shortlist.set_four(i, scores, tags); });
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
      if (has_piece) {
        begin = picks_before(begin, best.count);
        end = picks_before(end, best.count);
      }
      if (end - begin < shortlisted) cutoff = -INFINITY;
      if (piece < kMaxBlocks) storage_.cutoffs[piece] = cutoff;
      if (!Team::sync_any(cutoff > -INFINITY)) return best.count;

      list_.keep_picks(best.count, best.count);
      const bool reopen = cutoff > -INFINITY && pieces_ahead(piece, cutoff) < max_splices();
      const int new_size = reopen ? row_.size(piece) : end - begin;
      const Team::Scan scan = Team::exclusive_sum(storage_.scan, new_size | (reopen ? 1 << 16 : 0));
      const int new_begin = scan.before & 0xffff;
      if (reopen) {
        storage_.splices[scan.before >> 16] = {piece, begin, end, new_begin, new_begin + new_size};
        cutoff = -INFINITY;
      }
      begin = new_begin;
      end = new_begin + new_size;
      size = scan.total & 0xffff;

      Team::sync();  // the splices are written
      make_room(scan.total >> 16, best.count);
      load_pieces(scan.total >> 16);
    }
  }

 private:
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
    List::template start_loading<4>(list_.entries().scores, shortlists.scores, row_.total_offered());
    ptx::commit_copies();
    List::template start_loading<4>(list_.entries().tags, shortlists.tags, row_.total_offered());
    ptx::commit_copies();
  }

  __device__ int picks_before(int index, int num_picks) const {
    return count_leading(num_picks, [&](int i) { return list_.picks()[i] < index; });
  }

  // How many of 0 .. size - 1 pass a test that holds for a leading run of them.
  template <class Test>
  __device__ static int count_leading(int size, Test test) {
    int count = 0;
#pragma unroll 1
    for (int step = size > 0 ? 1 << (31 - __clz(size)) : 0; step > 0; step >>= 1) {
      if (count + step <= size && test(count + step - 1)) count += step;
    }
    return count;
  }

  // Pieces are reopened best cutoff first, which raises the threshold soonest and so rules out most of the others.
  __device__ int pieces_ahead(int piece, float cutoff) const {
    int ahead = 0;
#pragma unroll 2
    for (int first = 0; first < row_.count(); first += 4) {
      const float4 loaded = reinterpret_cast<const float4*>(storage_.cutoffs)[first / 4];
      const float others[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) ahead += first + i < piece ? others[i] >= cutoff : others[i] > cutoff;
    }
    return ahead;
  }

  __device__ int max_splices() const {
    return lesser((list_.capacity() - k_) / row_.largest_size(), MergeStorage::kMaxSplices);
  }

  // Moves the entries of the other pieces to their new places. Entries only move up, so it works from the end.
  __device__ void make_room(int num_splices, int size) const {
    const Candidates& entries = list_.entries();
#pragma unroll 1
    for (int end = size; end > 0; end -= Team::kThreads) {
      const int index = end - 1 - Team::thread();
      const int passed = count_leading(num_splices, [&](int i) { return storage_.splices[i].old_begin <= index; });
      const MergeStorage::Splice& last = storage_.splices[greater(passed - 1, 0)];
      const bool moves = passed > 0 && index >= last.old_end;
      const float score = moves ? entries.scores[index] : 0.0F;
      const int tag = moves ? entries.tags[index] : 0;
      Team::sync();  // this batch is read before any of it is overwritten
      if (moves) entries.set(index + last.new_end - last.old_end, score, tag);
    }
  }

  __device__ void load_pieces(int num_splices) const {
#pragma unroll 1
    for (int i = 0; i < num_splices; ++i) {
      const MergeStorage::Splice splice = storage_.splices[i];
      const Candidates source = exchange_.whole_piece(row_, splice.piece);
      const Candidates target = list_.entries().from(splice.new_begin);
      List::template start_loading<1>(target.scores, source.scores, splice.new_end - splice.new_begin);
      List::template start_loading<1>(target.tags, source.tags, splice.new_end - splice.new_begin);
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
