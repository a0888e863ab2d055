// Guesses between which scores a row's k-th best lies. Any guess gives the right picks, and a good one gives them soon.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/order_bins.cuh"
#include "select/score_bins.cuh"
#include "select/score_chunks.cuh"
#include "select/score_types.cuh"

namespace kvsieve::gpu {

// Equal steps of the score, best first, around 32 of a row's scores. So they suit any scale, and each warp finds the
// same ones by itself.
class EvenBins {
 public:
  template <class Score>
  __device__ static Score lane_score(AlignedRow<Score> row) {
    return row.base[row.begin + __umulhi(Warp::lane() * 0x9e3779b9U + 0x4f1bbcdcU, row.size())];
  }

  // By a whole warp. The bins span so many times the range of its scores, and reach further above it than below.
  __device__ EvenBins(float lane_score, int bins, float widening) : last_byte_(4 * bins - 1) {
    const bool counts = fabsf(lane_score) < 0x1p120F;
    const ScoreRange range = (counts ? ScoreRange{lane_score, lane_score} : ScoreRange::empty()).widest();
    const float low = fminf(range.low, 0x1p120F);
    span_ = widening * fmaxf(range.high - low, fabsf(low) * 0x1p-21F + 0x1p-126F);
    base_ = low - span_ * (0.2F - 0.2F / widening);
    scale_ = ptx::reciprocal(span_);
  }

  // Those beyond either end go to its bin, and NaN to the last. The product is subnormal, so its bits are a count.
  __device__ void count(int* histogram, float score) const {
    const float bytes = ptx::multiply_down(__saturatef((score - base_) * scale_), __int_as_float(last_byte_));
    atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(histogram) + (~__float_as_int(bytes) & (last_byte_ - 3))),
              1);
  }

  // A little wider than the bin, for the roundings.
  __device__ Bracket bracket(int bin) const {
    const float share = 4.0F * ptx::reciprocal(static_cast<float>(last_byte_));
    const auto edge = [&](float steps) { return score_order(base_ + span_ * (steps * share)); };
    const auto steps = static_cast<float>(last_byte_ / 4 - bin);
    return {bin == last_byte_ / 4 ? Bracket::widest().floor : edge(steps - 0.01F) - 1,
            bin == 0 ? Bracket::widest().top : edge(steps + 1.01F)};
  }

 private:
  int last_byte_;  // of the histogram
  float base_;
  float span_;
  float scale_;
};

struct Guess {
  Bracket bracket;
  int likely_top;  // few of its scores are above this

  __device__ static Guess of(Bracket bracket) { return {bracket, bracket.top}; }

  __device__ Guess uniform() const {
    return {{Warp::uniform(bracket.floor), Warp::uniform(bracket.top)}, Warp::uniform(likely_top)};
  }
};

struct GuessStorage {
  RankedBin top;
  RankedBin floor;
  Team::ScanStorage scan;
  Bracket spans[Team::kWarps];
  int2 counts[Team::kWarps];  // of the samples above a range, and in it
};

// Methods are called by the whole crew. They take a histogram of zeros, and leave one.
//
// The sample is 1 << shift fours, one from each of equal parts of the row, at scattered places so that no period in the
// scores lines up with them.
template <class Score>
class BracketGuess {
 public:
  // More than would do for independent scores, since the four of a sample are neighbours.
  static constexpr float kDeviations = 5.0F;

  // A bracket should hold fewer than `room` scores, which is at least 16.
  __device__ BracketGuess(Crew crew, GuessStorage& storage, int* histogram, AlignedRow<Score> row, int shift, int room)
      : crew_(crew),
        storage_(&storage),
        histogram_(histogram),
        fours_(reinterpret_cast<const Four*>(row.base) + ((row.begin + 3) >> 2)),
        num_fours_((row.end >> 2) - ((row.begin + 3) >> 2)),
        shift_(shift),
        room_(room) {}

  // Calls meanwhile() while the sample is on its way.
  template <class Meanwhile>
  __device__ Guess from_sample(int k, Score lane_score, Meanwhile meanwhile) const {
    Four four = sample(crew_.thread());
    meanwhile();
    const Ranks ranks = ranks_of(k, kDeviations);
    const EvenBins bins(static_cast<float>(lane_score), crew_.bins(), 3.0F);
#pragma unroll 1
    for (int next = crew_.threads();; next += crew_.threads()) {
      for (const Score score : four.values) bins.count(histogram(), static_cast<float>(score));
      if (next == 1 << shift_) break;
      four = sample(next + crew_.thread());
    }
    const Guess guess = find_ends(Bracket::widest(), ranks, 4 << shift_, [&](int bin) { return bins.bracket(bin); });
    if (__builtin_expect(Warp::uniform(has_room()), 1)) return guess.uniform();
    return refine(*this, Bracket::widest(), k, kDeviations, true).uniform();
  }

  // For a row whose every score count(bins) counts. The bracket is then one bin.
  template <class Count>
  __device__ Guess from_all(int k, int size, Score lane_score, Count count) const {
    const EvenBins bins(static_cast<float>(lane_score), crew_.bins(), 1.75F);
    count(bins);
    OwnBins(crew_, histogram(), storage().scan).find(lesser(k, size), storage().top, [&](int bin) {
      return bins.bracket(bin);
    });
    crew_.sync();  // the bin is written
    const RankedBin found = storage().top;
    if (__builtin_expect(Warp::uniform(lesser(found.size, size)) <= room_, 1))
      return Guess::of(found.bracket).uniform();
    return refine(*this, found.bracket, k, kDeviations, false).uniform();
  }

  // After a guess has failed, and shown that the k-th best is within `bounds`.
  __device__ Guess again(Bracket bounds, int k) const {
    return num_fours_ > 0 ? refine(*this, bounds, k, 2 * kDeviations, false).uniform() : Guess::of(bounds);
  }

 private:
  using Four = FourScores<Score>;

  struct Ranks {
    int top;
    int middle;
    int floor;
  };

  __device__ GuessStorage& storage() const { return *static_cast<GuessStorage*>(storage_); }
  __device__ int* histogram() const { return static_cast<int*>(histogram_); }

  __device__ Four sample(unsigned index) const {
    const unsigned fraction = __funnelshift_r(index * 0x9e3779b9U, index, shift_);
    return static_cast<const Four*>(fours_)[__umulhi(fraction, num_fours_)];
  }

  // Those in the sample between which the row's k-th best lies, but for so many standard deviations.
  __device__ Ranks ranks_of(int k, float deviations) const {
    const float share = __saturatef(static_cast<float>(k) * ptx::reciprocal(static_cast<float>(4 * num_fours_)));
    const float expected = share * static_cast<float>(4 << shift_);
    const float margin = deviations * ptx::reciprocal(rsqrtf(expected * (1.0F - share) + 0.25F));
    return {static_cast<int>(expected - margin), static_cast<int>(expected) + 1,
            static_cast<int>(expected + margin + 3.0F)};
  }

  // Among `total` counted samples. An end whose rank none has is that of `bounds`. Syncs before and after.
  template <class BracketOf>
  __device__ Guess find_ends(Bracket bounds, Ranks ranks, int total, BracketOf bracket_of) const {
    const OwnBins own(crew_, histogram(), storage().scan);
    own.find(lesser(greater(ranks.top, 1), total), storage().top, bracket_of);
    own.find(lesser(greater(ranks.floor, 1), total), storage().floor, bracket_of);
    crew_.sync();  // the ends are written
    const int top = storage().top.bracket.top;
    return {{ranks.floor > total ? bounds.floor : storage().floor.bracket.floor, ranks.top < 1 ? bounds.top : top},
            top};
  }

  // For the scores between the ends.
  __device__ bool has_room() const {
    const int samples = storage().floor.before + storage().floor.size - storage().top.before;
    return static_cast<unsigned>(samples * num_fours_) >> shift_ <= static_cast<unsigned>(room_ - room_ / 4);
  }

  template <class Visit>
  __device__ void for_each_sample(Visit visit) const {
#pragma unroll 1
    for (int next = 0; next < 1 << shift_; next += crew_.threads()) {
      const Four four = sample(next + crew_.thread());
      for (const Score score : four.values) visit(score_order(pickable(static_cast<float>(score))));
    }
    Warp::rejoin();
  }

  // Fits bins to the samples in a range, until the ends have few between them. If they have too many, one end's bin is
  // crowded. The range then becomes that part which has the likeliest rank: either end's bin, or what is between them.
  __device__ __noinline__ static Guess refine(BracketGuess self, Bracket range, int k, float deviations,
                                              bool has_ends) {
    __builtin_assume(__isShared(self.storage_));
    __builtin_assume(__isShared(self.histogram_));
    __builtin_assume(__isGlobal(self.fours_));
    GuessStorage& storage = self.storage();
    const Crew crew = self.crew_;
    const Ranks all = self.ranks_of(k, deviations);
#pragma unroll 1
    for (int middle = all.middle;; has_ends = true) {
      if (has_ends) {
        const RankedBin top = storage.top;
        const RankedBin floor = storage.floor;
        const bool is_top = middle <= top.before + top.size;
        if (!is_top && middle <= floor.before) {
          return Guess::of({lesser(floor.bracket.top, top.bracket.floor), top.bracket.floor});
        }
        range = is_top ? top.bracket : floor.bracket;
      }
      if (range.is_one_value()) return Guess::of(range);

      Bracket span{INT32_MAX, INT32_MIN};
      int2 counts{};
      self.for_each_sample([&](int order) {
        counts.x += order > range.top;
        if (!range.holds(order)) return;
        ++counts.y;
        span = {lesser(span.floor, order - 1), greater(span.top, order)};
      });
      span = span.joined();
      counts = {Warp::sum(counts.x), Warp::sum(counts.y)};
      if (Warp::lane() == 0) storage.spans[crew.warp()] = span, storage.counts[crew.warp()] = counts;
      crew.sync();  // both are written
      span = storage.spans[Warp::lane() & (crew.warps() - 1)].joined();
      counts = Warp::lane() < crew.warps() ? storage.counts[Warp::lane()] : int2{};
      const int above = Warp::sum(counts.x);
      const int total = Warp::sum(counts.y);
      if (total * self.num_fours_ >> self.shift_ <= self.room_ / 4) return Guess::of(range);
      if (span.is_one_value()) return Guess::of(span);

      const OrderBins bins(span, crew.bins());
      self.for_each_sample([&](int order) {
        if (range.holds(order)) bins.count(self.histogram(), order);
      });
      middle = all.middle - above;
      const Guess guess = self.find_ends(range, {all.top - above, middle, all.floor - above}, total,
                                         [&](int bin) { return bins.bracket(bin, span); });
      if (self.has_room()) return guess;
    }
  }

  Crew crew_;

  // NVVM cannot tell the memory of typed pointers that a struct passes to a call.
  void* storage_;
  void* histogram_;
  const void* fours_;
  int num_fours_;
  int shift_;
  int room_;
};

}  // namespace kvsieve::gpu
