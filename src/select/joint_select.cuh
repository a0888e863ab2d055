// Exact top-k of rows whose pieces are in several blocks. It is one selection, with TeamSelect's steps, and every
// piece ends with its own picks and their place in the row. The pieces meet twice:
//
//   1. Each adds its histogram to the row's, and reads the sum. What a bin held before is where its finalists go.
//   2. Each posts its finalists and its number of sure picks, and reads the others'.
//
// If the boundary bin is too full, they post its range instead, and go round again with finer bins.
//
// A block may have pieces of two rows. One warp leads each, half of the team reads its mail, and the warps share the
// scores out by their number. Every instruction that all sixteen run costs eight cycles here, so each does its own
// part alone.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/candidate_list.cuh"
#include "select/exchange.cuh"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {

struct alignas(16) Piece {
  int index;        // in position order
  int count;        // of the row's pieces
  int slot;         // the row's own in the launch
  int first_place;  // and so are the `count` places from this one on
  int max_size;     // of any of them, a multiple of four

  __device__ bool is_last() const { return index == count - 1; }
};

struct PieceStorage {
  SelectStorage select;  // with the histogram of the piece
  Piece piece;
  int2 earlier;       // the picks of the pieces before it, but for the threshold's ties; and those
  int size;           // of its part of the list, a multiple of four
  int is_called_off;  // in the first piece's

  // By the team.
  __device__ void init() {
    select.init();
    if (Team::thread() == 0) is_called_off = 0;
  }
};

// Output is a small value, and `piece` is 0 or 1:
//   is_plain()           whether of<true>() serves
//   of<kIsPlain>(piece)  a function (entry, index), by any thread: that entry of the row is this one of the list, or
//   with
//                        -1 padding
//   write(piece, count)  by the team: the whole row is the list's picks
//   needs_all()          whether a row that may have fewer than k picks is left unwritten
//
// kOwnQuads is as for TeamSelect.
template <int kMaxPieces, int kOwnQuads = 0>
class JointSelect {
  using Own = OwnScores<std::uint32_t, kOwnQuads>;

 public:
  // Two pieces may leave a warp's worth of threads without scores.
  static constexpr int kOwningThreads = Team::kThreads - (kMaxPieces - 1) * Warp::kThreads;
  static constexpr int kMaxSize = 4 * Own::kMaxQuads * kOwningThreads;

  // The warp that answers the roll call for the block. Its bins are most often empty.
  static constexpr int kAnsweringWarp = Team::kWarps - 3;

  // By the team, which has synced since it wrote the storage. The pieces lie end to end in the list.
  __device__ JointSelect(PieceStorage* storage, int num_pieces, const CandidateList& list, const Exchange& exchange,
                         int k)
      : storage_(storage),
        list_(list),
        exchange_(exchange),
        k_(k),
        warp_(Warp::uniform_index()),
        all_(kMaxPieces > 1 && num_pieces > 1 ? 3 : 1) {}

  // Returns false if the first piece's row is left unwritten.
  template <class Output>
  __device__ bool run(RollCall roll_call, const Output& output) const {
    int4 places[kMaxPieces];
    add_bins(all_, 0, places);
    if (warp_ == kAnsweringWarp && !roll_call.is_complete()) ptx::poke(&storage_[0].is_called_off, 1);
    Part part = own_part();  // while the bins are on their way
    const bool may_wait = find_boundaries(all_, 0, places);
    const bool has_few = storage_[0].select.boundary.has_few() & storage_[all_ / 2].select.boundary.has_few();
    if (__builtin_expect(may_wait && has_few && output.is_plain(), 1)) return finish<true>(part, output);
    return finish_slowly(*this, output);
  }

 private:
  // A thread's scores.
  struct Part {
    Own own;
    int piece;
    int first_entry;  // of the piece, in the list
    bool has_scores;  // its warp
    int lane_piece;   // the piece of the warp with this lane's number, if there is one
  };

  __device__ static bool is_among(int piece, unsigned pieces) {
    return piece < kMaxPieces && (pieces >> piece & 1U) != 0;
  }

  // The first piece's scores go to the first threads, and the second's to the last.
  __device__ Part own_part() const {
    const int first_size = storage_[0].size;
    const int second_size = all_ > 1 ? storage_[kMaxPieces - 1].size : 0;
    const int quads = Own::quads_each(first_size + second_size, kOwningThreads);
    const int warp_size = 4 * Warp::kThreads * quads;
    const int lane_piece = Warp::lane() < Team::kWarps ? Warp::lane() * warp_size >= first_size : -1;
    const float* scores = list_.entries().scores;
    if (all_ == 1 || warp_ * warp_size < first_size) {
      return {Own(scores, first_size, Team::thread() * quads, quads), 0, 0, warp_ * warp_size < first_size, lane_piece};
    }
    return {Own(scores + first_size, second_size, second_size / 4 - (Team::kThreads - Team::thread()) * quads, quads),
            1, first_size, (Team::kWarps - 1 - warp_) * warp_size < second_size, lane_piece};
  }

  // All that is rare has its own copy of the code. The usual way runs once in a block, and the less it must jump over,
  // the sooner its instructions are fetched: that is worth 1 to 2 us.
  template <class Output>
  __device__ __noinline__ static bool finish_slowly(JointSelect joint, Output output) {
    __builtin_assume(__isShared(joint.storage_));
    if (joint.storage_[0].is_called_off != 0) {
      joint.hand_over(output);
      return true;
    }
    Part part = joint.own_part();
    return joint.template finish<false>(part, output);
  }

  // From the first boundaries on. If `kIsUsual`, they have few scores and the output is plain.
  template <bool kIsUsual, class Output>
  __device__ bool finish(Part& part, const Output& output) const {
    PieceStorage& owned = storage_[part.piece];
    const int mailed = kMaxPieces > 1 ? warp_ / (Team::kWarps / 2) : 0;
    const int led = Team::kWarps - 1 - warp_;
    int4 finalists{};  // two that this thread has read
#pragma unroll 1
    for (unsigned open = all_, round = 0;;) {
      if (kIsUsual || is_among(part.piece, open)) post_undecided<kIsUsual>(owned, part.own, part.has_scores);
      if (is_among(led, open)) {
        ptx::named_barrier<kCountsBarrier, Team::kThreads>();
        post_report<kIsUsual>(storage_[kMaxPieces > 1 ? led : 0], part.lane_piece == led, round);
      } else {
        ptx::named_arrive_at<Team::kThreads>(kCountsBarrier);
      }
      if (is_among(mailed, open) && (kMaxPieces > 1 || warp_ < Team::kWarps / 2))
        finalists = read_mail<kIsUsual>(storage_[mailed], round);
      Team::sync();  // the finalists, or the pieces' ranges, are written

      if (is_among(led, open)) {
        SelectStorage& select = storage_[kMaxPieces > 1 ? led : 0].select;
        if (kIsUsual || select.boundary.has_few()) Finalists(select, select.boundary).write_threshold();
      }
      unsigned still_open = 0;
      for_each(open, [&](int i, PieceStorage& each) {
        if (!kIsUsual && !each.select.boundary.has_few() && !all_tie(each)) still_open |= 1U << i;
        if (each.piece.is_last()) exchange_.bins(each.piece.slot, round).clear();  // every piece has read them
      });
      Team::sync();  // the threshold is written
      open = still_open;
      if (open == 0) break;

      if (is_among(part.piece, open))
        part.own.count_undecided(RangeBins(undecided_range(owned)), owned.select.histogram);
      Team::sync();  // the histogram is complete
      int4 places[kMaxPieces];
      add_bins(open, ++round, places);
      find_boundaries(open, round, places);
    }

    if (__any_sync(Warp::kAll, finalists.y != 0)) count_earlier(storage_[mailed], finalists);
    const Threshold threshold = owned.select.threshold;
    int through = 0;
    if (part.has_scores) {
      if (kIsUsual || owned.select.boundary.has_few()) part.own.settle(threshold.score);
      through = Warp::inclusive_sum(part.own.counts());
    }
    if (Warp::lane() == Warp::kThreads - 1) warp_counts()[Warp::index()] = through;
    const auto put = output.template of<kIsUsual>(part.piece);
    Team::sync();  // both are written

    // With a threshold of -inf there may be fewer than k picks.
    if (output.needs_all() && storage_[0].select.threshold.score == -INFINITY) return false;
    const auto counts_before = [&](int piece, int warp) {
      return Warp::sum(part.lane_piece == piece && Warp::lane() < warp ? warp_counts()[Warp::lane()] : 0);
    };
    if (part.has_scores) {
      const int before = counts_before(part.piece, warp_) + through - part.own.counts();
      const int2 earlier = owned.earlier;
      const int first = earlier.x + (before & 0xffff) + lesser(earlier.y + (before >> 16), threshold.ties);
      part.own.for_each_pick(part.own.picks(before, threshold.ties - earlier.y),
                             [&](int i, int index) { put(first + i, part.first_entry + index); });
    }
    if (is_among(led, all_)) {
      const PieceStorage& each = storage_[kMaxPieces > 1 ? led : 0];
      if (__builtin_expect(each.select.threshold.score == -INFINITY && each.piece.is_last(), 0)) {
        const auto pad = output.template of<kIsUsual>(led);
#pragma unroll 1
        for (int i = each.earlier.x + (counts_before(led, Team::kWarps) & 0xffff) + Warp::lane(); i < k_;
             i += Warp::kThreads)
          pad(i, -1);
      }
    }
    return true;
  }

  static constexpr int kCountsBarrier = 2;
  static constexpr int kCountBits = 16;
  static constexpr int kFewPieces = 24;
  static constexpr int kHalfThreads = Team::kThreads / 2;

  __device__ int* warp_counts() const { return storage_[0].select.scans[1].warp_totals; }

  // Calls visit(index, storage) for the pieces that have a bit.
  template <class Visit>
  __device__ void for_each(unsigned pieces, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kMaxPieces; ++i) {
      if (kMaxPieces == 1 || (pieces >> i & 1U) != 0) visit(i, storage_[i]);
    }
  }

  __device__ void add_bins(unsigned pieces, int round, int4 (&places)[kMaxPieces]) const {
    for_each(pieces, [&](int i, PieceStorage& each) {
      places[i] = exchange_.bins(each.piece.slot, round).add(each.select.take_own_bins());
    });
  }

  // The first meeting. Returns false if the blocks may not wait for each other.
  __device__ bool find_boundaries(unsigned pieces, int round, const int4 (&places)[kMaxPieces]) const {
    const RowBins* bins[kMaxPieces];
    int counts[kMaxPieces];
    int wanted[kMaxPieces];
    ScoreRange ranges[kMaxPieces];
    for_each(pieces, [&](int i, PieceStorage& each) {
      bins[i] = &exchange_.bins(each.piece.slot, round);
      counts[i] = each.piece.count;
      wanted[i] = k_;
      if (__builtin_expect(round > 0, 0)) wanted[i] = each.select.boundary.wanted, ranges[i] = undecided_range(each);
      if (Team::thread() == Team::kThreads - 1) each.earlier = {};
    });
    // While many pieces are still to come, reads of the bins would hold up their additions.
    RowBins::Reading readings[kMaxPieces] = {};
    for (bool is_whole = false; !__any_sync(Warp::kAll, is_whole);) {
      for_each(pieces, [&](int i, PieceStorage&) {
        bins[i]->read(readings[i], counts[i] - readings[i].pieces() <= kFewPieces);
      });
      is_whole = true;
      for_each(pieces, [&](int i, PieceStorage&) { is_whole &= readings[i].is_of(counts[i]); });
      is_whole |= ptx::peek(&storage_[0].is_called_off) != 0;
    }
    for_each(pieces, [&](int i, PieceStorage& each) { readings[i].search().share_sum(each.select); });
    Team::sync();  // the warps' sums are written
    for_each(pieces, [&](int i, PieceStorage& each) {
      readings[i].search().find(each.select, round == 0, ranges[i], wanted[i], places[i]);
    });
    const bool may_wait = storage_[0].is_called_off == 0;
    Team::sync();  // the boundaries are written
    return may_wait;
  }

  template <bool kHasFew>
  __device__ void post_undecided(PieceStorage& owned, Own& own, bool has_scores) const {
    int counts = 0;
    if (has_scores) {
      const Boundary boundary = owned.select.boundary;
      const Piece piece = owned.piece;
      own.classify(boundary.range);
      counts = Warp::sum(own.counts());
      if (kHasFew || boundary.has_few()) {
        int2* finalists = exchange_.mail(piece.slot).finalists;
        own.for_each_undecided([&](float score) {
          ptx::store_fresh(finalists + atomicInc(&owned.select.next_finalist, ~0U),
                           {score_order(score), piece.index + 1});
        });
      } else {
        const ScoreRange range = own.undecided_range();
        if (Warp::lane() == 0) storage_[0].select.warp_ranges[Warp::index()] = range;
      }
    }
    if (Warp::lane() == 0) warp_counts()[Warp::index()] = counts;
  }

  // By the leading warp. In a lane, `is_own` tells whether that warp has scores of the piece or none.
  template <bool kHasFew>
  __device__ void post_report(const PieceStorage& led, bool is_own, int round) const {
    const Piece piece = led.piece;
    const int own_counts = is_own ? warp_counts()[Warp::lane()] : 0;
    const int counts = Warp::sum(own_counts);
    ScoreRange range;
    if (!kHasFew && !led.select.boundary.has_few()) {
      range = (own_counts >> 16 != 0 ? storage_[0].select.warp_ranges[Warp::lane()] : ScoreRange::empty()).widest();
      // The next round's bins are clear before anyone can start it.
      if (piece.is_last()) {
        auto* next = reinterpret_cast<int4*>(&exchange_.bins(piece.slot, round + 1));
#pragma unroll 1
        for (unsigned i = Warp::lane(); i < sizeof(RowBins) / sizeof(int4); i += Warp::kThreads) next[i] = {};
        __threadfence();
        __syncwarp();
      }
    }
    const int stamp = (round + 1) << kCountBits;
    const int2 picked{stamp + (counts & 0xffff), __float_as_int(range.low)};
    const int2 undecided{stamp + (counts >> 16), __float_as_int(range.high)};
    int2* report = exchange_.mail(piece.slot).reports[piece.index];
    if (Warp::lane() < 2) ptx::store_fresh(report + Warp::lane(), Warp::lane() == 0 ? picked : undecided);
  }

  // The second meeting. A thread waits for one piece's report and two finalists, and returns these.
  template <bool kHasFew>
  __device__ int4 read_mail(PieceStorage& mailed, int round) const {
    static_assert(kMaxBlocks <= kHalfThreads && kMaxFinalists == 2 * kHalfThreads);
    const Piece piece = mailed.piece;
    const Boundary boundary = mailed.select.boundary;
    const int thread = Team::thread() % kHalfThreads;
    const bool has_few = kHasFew || boundary.has_few();
    const int left = has_few ? boundary.size - 2 * thread : 0;
    int4 two{};
    if (!__any_sync(Warp::kAll, left > 0 || thread < piece.count)) return two;

    const RowMail& mail = exchange_.mail(piece.slot);
    const Finalists finalists(mailed.select, boundary);
    const int stamp = (round + 1) << kCountBits;
    int4 report{stamp, __float_as_int(INFINITY), stamp, __float_as_int(-INFINITY)};
    // What has come is not read again: every block of the row reads these same lines.
    bool lacks_report = thread < piece.count;
    bool lacks_finalist = left > 0;
    do {
      if (lacks_report) report = ptx::load_fresh_pairs(mail.reports[thread]);
      if (lacks_finalist) two = ptx::load_fresh_pairs(mail.finalists + 2 * thread);
      lacks_report = lesser(report.x, report.z) < stamp;
      lacks_finalist = (left > 0 && two.y == 0) || (left > 1 && two.w == 0);
    } while (__any_sync(Warp::kAll, lacks_report || lacks_finalist));

    if (left > 0) finalists.add(2 * thread, two.x);
    if (left > 1) finalists.add(2 * thread + 1, two.z);
    // Without finalists, the last round is one in which all undecided scores tie.
    const bool is_earlier = thread < piece.index;
    add_earlier(mailed, Warp::sum(is_earlier ? report.x - stamp : 0),
                has_few ? 0 : Warp::sum(is_earlier ? report.z - stamp : 0));
    if (!has_few) {
      const ScoreRange range = ScoreRange{__int_as_float(report.y), __int_as_float(report.w)}.widest();
      if (Warp::lane() == 0) reinterpret_cast<ScoreRange*>(mailed.select.finalists)[thread / Warp::kThreads] = range;
    }
    return two;
  }

  // By whole warps, after a meeting without finalists, whose place the ranges have taken.
  __device__ static ScoreRange undecided_range(const PieceStorage& storage) {
    const auto* ranges = reinterpret_cast<const ScoreRange*>(storage.select.finalists);
    return (Warp::lane() * Warp::kThreads < storage.piece.count ? ranges[Warp::lane()] : ScoreRange::empty()).widest();
  }

  // Then they are the threshold.
  __device__ static bool all_tie(PieceStorage& storage) {
    const ScoreRange range = undecided_range(storage);
    if (Team::thread() == 0)
      storage.select.threshold = {range.low, range.low > -INFINITY ? storage.select.boundary.wanted : 0};
    return range.low == range.high;
  }

  __device__ static void add_earlier(PieceStorage& storage, int picks, int ties) {
    if (Warp::lane() < 2) atomicAdd(&storage.earlier.x + Warp::lane(), Warp::lane() == 0 ? picks : ties);
  }

  __device__ static void count_earlier(PieceStorage& mailed, int4 two) {
    const int threshold = score_order(mailed.select.threshold.score);
    const unsigned index = mailed.piece.index;
    const auto counts = [&](int order, unsigned piece) {
      return (piece - 1 < index) * ((order > threshold) + ((order == threshold) << 16));
    };
    const int sum = Warp::sum(counts(two.x, two.y) + counts(two.z, two.w));
    add_earlier(mailed, sum & 0xffff, sum >> 16);
  }

  // The way on without waiting: each piece leaves its k best, and the last to do so selects among them all.
  template <class Output>
  __device__ void hand_over(const Output& output) const {
    const int each_k = round_up(k_, 4);
#pragma unroll 1
    for (int i = 0; i <= all_ / 2; ++i) {
      const Piece piece = storage_[i].piece;
      const int size = lesser(piece.max_size, each_k);
      const CandidateList list = list_.after(i * storage_[0].size, storage_[i].select);
      list.store_picks(exchange_.picks().from(piece.first_place * each_k + piece.index * size),
                       list.pick_best(storage_[i].size, k_).count, size);
    }
#pragma unroll 1
    for (int i = 0; i <= all_ / 2; ++i) {
      const Piece piece = storage_[i].piece;
      if (!Team::arrives_last(exchange_.arrivals(piece.slot), piece.count)) continue;
      exchange_.bins(piece.slot, 0).clear();
      const Candidates all = exchange_.picks().from(piece.first_place * each_k);
      const ScoreStream<float> stream{
          .scores = all.scores, .size = piece.count * lesser(piece.max_size, each_k), .tags = all.tags};
      output.write(i, StreamSelect<float>::pick(list_, k_, stream).count);
    }
  }

  PieceStorage* storage_;
  CandidateList list_;
  Exchange exchange_;
  int k_;
  int warp_;
  unsigned all_;  // a bit for each piece
};

}  // namespace kvsieve::gpu
