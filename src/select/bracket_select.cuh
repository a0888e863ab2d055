// Exact top-k of a row of scores in global memory, which is usually read once.
//
// A guess gives a bracket around the k-th best score. The scores above it are marked in a bitmap, and those in it are
// listed, in any order. The best of the list are marked too, and the bitmap puts all picks in position order. The
// counts show whether the guess held. If not, the row is read again with a better bracket.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/bracket_guess.cuh"
#include "select/crew.cuh"
#include "select/order_bins.cuh"
#include "select/pick_bitmap.cuh"
#include "select/score_chunks.cuh"

namespace kvsieve::gpu {

// Methods are called by the whole crew. A row with a chunk for each warp at most is short: it stays in shared memory,
// and needs no sample. A part of the team takes only those.
template <class Score>
class BracketSelect {
  using Stage = ChunkStage<Score>;
  using Guesser = BracketGuess<Score>;

 public:
  // The longest row for which a crew's shared memory serves, or 0. For a part of the team it is an AlignedRow's end.
  static int max_size(int bytes, int k, int warps = Team::kWarps) {
    const auto serves = [&](int chunks) {
      const int capacity = capacity_in(bytes, warps, chunks + 1);
      if (capacity < greater(kChunkScores / 64 * (chunks + 1), kMinCapacity) || 4 * k > warps * Stage::kBytes)
        return false;
      return chunks == warps ||
             (warps == Team::kWarps && sample_serves(kMaxSampleShift, capacity, chunks * kChunkScores, k));
    };
    int chunks = 0;
    while (chunks + warps < kMaxChunks && serves(chunks + warps)) chunks += warps;
    return chunks * kChunkScores;
  }

  // `histogram` has zeros in the crew's bins, and is left so. `memory` is aligned to 16 bytes.
  __device__ BracketSelect(Crew crew, int* histogram, void* memory, int bytes, AlignedRow<Score> row, int k)
      : crew_(crew),
        histogram_(histogram),
        storage_(*static_cast<Storage*>(memory)),
        row_(row),
        k_(k),
        capacity_(capacity_in(bytes, crew.warps(), row_.chunks())),
        stage_(stages(), crew.warp() * Stage::kBytes) {}

  // Returns the number of picks. The crew has synced since it last used the memory. Syncs afterwards, and calls
  // after_reading() once the row has come from memory.
  template <class AfterReading>
  __device__ int pick(AfterReading after_reading) const {
    Guess guess = first_guess();
    Bracket bounds = Bracket::widest();
    int listed;
    int wanted;  // of those
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      read(guess);
      if (is_first) after_reading();
      crew_.sync();  // the row is read
      listed = Warp::uniform(storage_.totals[0]);
      wanted = k_ - Warp::uniform(storage_.totals[1]);
      const Bracket bracket = guess.bracket;
      const bool is_below = wanted > listed && bracket.floor != Bracket::widest().floor;
      const bool overflows = listed > capacity_ && !bracket.is_one_value();
      if (__builtin_expect(wanted >= 0 && !is_below && !overflows, 1)) break;

      // Only a second guess may fail too. From then on each reading divides the bounds by the number of bins.
      const Bracket bin = overflows ? split_list(guess, capacity_, wanted).bracket : bracket;
      if (wanted < 0) {
        bounds.floor = bracket.top;
      } else if (is_below) {
        bounds.top = bracket.floor;
      } else {
        bounds = wanted == 0        ? Bracket{bracket.top, bracket.top}
                 : wanted >= listed ? Bracket{bracket.floor, bracket.floor}
                                    : bin;
      }
      crew_.sync();  // the totals are read
      start_reading();
      guess = is_first ? guesser().again(bounds, k_) : Guess::of(bounds).uniform();
      wait_if_short();
      crew_.sync();  // the totals are zero
    }

    const int taken = lesser(wanted, listed);
    if (taken > 0) {
      if (guess.bracket.is_one_value()) {
        bitmap().mark_first(ties(), taken);
      } else {
        mark_best(guess, listed, taken);
      }
      crew_.sync();  // all picks are marked
    }
    const int count = k_ - wanted + taken;
    bitmap().write_indices(positions(), -row_.begin);
#pragma unroll 1
    for (int i = count + crew_.thread(); i < k_; i += crew_.threads()) positions()[i] = -1;
    crew_.sync();  // the positions are written
    return count;
  }

  // Of the picks, ascending and padded with -1 to k.
  __device__ int* positions() const { return reinterpret_cast<int*>(stages()); }

 private:
  static constexpr int kMaxChunks = 129;
  static constexpr int kMinCapacity = 512;
  static constexpr int kMaxSampleShift = 10;
  static constexpr int kMaxRanked = 64;  // the scores that are compared with each other

  struct alignas(8) Entry {
    float score;
    int index;  // in the aligned row
  };

  // The stages follow this, then the list, and then the bitmap's words.
  struct Storage {
    GuessStorage guess;
    int totals[2];  // of the scores in the bracket, and above it
    unsigned num_finalists;
    int counts[kMaxChunks];
    int tie_counts[kMaxChunks];
  };

  static constexpr int kStorageBytes = round_up<int>(sizeof(Storage), 128);

  KVSIEVE_HOST_DEVICE static int capacity_in(int bytes, int warps, int chunks) {
    return (bytes - kStorageBytes - warps * Stage::kBytes - chunks * (kChunkScores / 8)) >> 3;
  }

  // A bracket holds about kDeviations * sqrt(k * size / fours) scores, which should fill 0.6 of the list at most.
  KVSIEVE_HOST_DEVICE static bool sample_serves(int shift, int capacity, int size, int k) {
    constexpr float kFactor = Guesser::kDeviations * Guesser::kDeviations / 0.36F;
    return kFactor / static_cast<float>(1 << shift) * static_cast<float>(k * size) <=
           static_cast<float>(capacity * capacity);
  }

  // They hold the finalists later, and then the positions.
  __device__ char* stages() const { return reinterpret_cast<char*>(&storage_) + kStorageBytes; }
  __device__ Entry* list() const { return reinterpret_cast<Entry*>(stages() + crew_.warps() * Stage::kBytes); }
  __device__ PickBitmap bitmap() const {
    return {crew_, row_.chunks(), reinterpret_cast<std::uint32_t*>(list() + capacity_), storage_.counts};
  }

  // A bracket of one value has these in place of the list.
  __device__ PickBitmap ties() const {
    return {crew_, row_.chunks(), reinterpret_cast<std::uint32_t*>(list()), storage_.tie_counts};
  }

  __device__ bool is_short() const { return row_.end <= crew_.warps() * kChunkScores; }
  __device__ int first_left() const { return row_.end - crew_.warp() * kChunkScores; }
  __device__ const Score* first_source() const {
    return row_.base + crew_.warp() * kChunkScores + Stage::lane_offset();
  }

  __device__ Guesser guesser() const {
    const int shift = kMaxSampleShift - sample_serves(kMaxSampleShift - 1, capacity_, row_.end, k_);
    return {crew_, storage_.guess, histogram_, row_, shift, capacity_};
  }

  __device__ void start_reading() const {
    if (first_left() > 0) stage_.start(first_source(), first_left());
    if (crew_.thread() == 0) storage_.totals[0] = storage_.totals[1] = 0, storage_.num_finalists = 0;
  }

  __device__ void wait_if_short() const {
    if (is_short() && first_left() > 0) stage_.wait(crew_.warp() == 0 ? row_.begin : 0, first_left());
  }

  __device__ Guess first_guess() const {
    const Score lane_score = EvenBins::lane_score(row_);
    if (!is_short()) return guesser().from_sample(k_, lane_score, [&] { start_reading(); });
    start_reading();
    return guesser().from_all(k_, row_.size(), lane_score, [&](EvenBins bins) {
      wait_if_short();
      if (first_left() > 0) stage_.for_own_scores([&](float score) { bins.count(histogram_, score); });
    });
  }

  __device__ OrderBins bins_of(Guess guess) const { return {{guess.bracket.floor, guess.likely_top}, crew_.bins()}; }

  // The warps take the chunks in turn, each at its own pace. What the list cannot hold goes to the histogram.
  __device__ void read(Guess guess) const {
    constexpr int kStep = Team::kWarps * kChunkScores;
    int left = first_left();
    if (left <= 0) return;
    const float top = Bracket::cutoff(guess.bracket.top);
    const float floor = Bracket::cutoff(guess.bracket.floor);
    const int capacity = guess.bracket.is_one_value() ? -1 : capacity_;
    const Score* source = Warp::held(first_source());
    int chunk = crew_.warp();
#pragma unroll 1
    do {
      if (!is_short()) stage_.wait(chunk == 0 ? row_.begin : 0, left);
      const auto [above, reaching] = stage_.beats(top, floor);
      const std::uint32_t inside = reaching & ~above;
      const int added = Warp::sum(__popc(inside));
      const int marked = Warp::sum(__popc(above));
      int first = 0;
      if (Warp::lane() < 2) first = atomicAdd(storage_.totals + Warp::lane(), Warp::lane() == 0 ? added : marked);
      const int through = Warp::inclusive_sum(__popc(inside));
      bitmap().set_chunk(chunk, above, marked);
      first = Warp::uniform(first);

      const int own_first = chunk * kChunkScores + 32 * Warp::lane();
      if (__builtin_expect(first + added <= capacity, 1)) {
        for_each_set_bit(
            inside, list() + first + through,
            [&](Entry* entry, int bit) { *entry = {stage_.own_score(bit), own_first + bit}; },
            [&](bool is_set, Entry* entry, int index) {
              const float score = stage_.score(index);
              if (is_set) *entry = {score, chunk * kChunkScores + index};
            });
      } else if (capacity < 0) {
        ties().set_chunk(chunk, inside, added);
      } else {
        overflow(guess, inside, first + through);
      }
      left -= kStep;
      if (left <= 0) return;
      __syncwarp();  // the stage is read
      source += kStep;
      __builtin_assume(__isGlobal(source));
      stage_.start(source, left);
      chunk += Team::kWarps;
    } while (true);
  }

  // The row will be read again, so only the scores matter.
  __device__ void overflow(Guess guess, std::uint32_t inside, int end) const {
    const OrderBins bins = bins_of(guess);
#pragma unroll 1
    for (int i = 0; i < 32; ++i) {
      const int bit = i ^ Warp::lane();
      const float score = stage_.own_score(bit);
      const int place = end - __popc(inside >> bit);
      if ((inside >> bit & 1U) != 0 && place < capacity_) list()[place].score = score;
      if ((inside >> bit & 1U) != 0 && place >= capacity_) bins.count(histogram_, score_order(score));
    }
    Warp::rejoin();
  }

  // Calls visit(entry) for the first so many.
  template <class Visit>
  __device__ void for_each_listed(int size, Visit visit) const {
#pragma unroll 1
    for (int first = crew_.warp() * Warp::kThreads; first < size; first += crew_.threads()) {
      if (first + Warp::lane() < size) visit(list()[first + Warp::lane()]);
    }
    Warp::rejoin();
  }

  // Syncs before and after. The bin means nothing unless some counted score has the rank.
  __device__ RankedBin find(OrderBins bins, Bracket counted, int rank) const {
    OwnBins(crew_, histogram_, storage_.guess.scan).find(rank, storage_.guess.top, [&](int bin) {
      return bins.bracket(bin, counted);
    });
    crew_.sync();  // the bin is written
    const RankedBin found = storage_.guess.top;
    return {found.bracket, Warp::uniform(found.before), Warp::uniform(found.size)};
  }

  __device__ RankedBin split_list(Guess guess, int size, int rank) const {
    const OrderBins bins = bins_of(guess);
    for_each_listed(size, [&](const Entry& entry) { bins.count(histogram_, score_order(entry.score)); });
    return find(bins, guess.bracket, rank);
  }

  // Splits a bin again, and leaves only its entries alive. If they all tie, they get scores that fall with the
  // position.
  __device__ RankedBin split_bin(Bracket bin, int size, int rank) const {
    constexpr int kFirstOrder = 1 << 30;
    const bool all_tie = bin.is_one_value();
    const Bracket span = all_tie ? Bracket{kFirstOrder - row_.end, kFirstOrder} : bin;
    const OrderBins bins(span, crew_.bins());
    for_each_listed(size, [&](Entry& entry) {
      const int order = score_order(entry.score);
      if (order > bin.top) bitmap().mark(entry.index);
      const int next = all_tie ? kFirstOrder - entry.index : order;
      entry.score = bin.holds(order) ? score_of_order(next) : -INFINITY;
      if (bin.holds(order)) bins.count(histogram_, next);
    });
    return find(bins, span, rank);
  }

  // Marks the best `wanted` of the list.
  __device__ void mark_best(Guess guess, int size, int wanted) const {
    if (size <= kMaxRanked) return mark_by_rank(list(), size, wanted);
    RankedBin found = split_list(guess, size, wanted);
    wanted -= found.before;
#pragma unroll 1
    while (__builtin_expect(found.size > kMaxRanked && found.size > wanted, 0)) {
      found = split_bin(found.bracket, size, wanted);
      wanted -= found.before;
    }

    const bool takes_all = found.size == wanted;
    const float floor = Bracket::cutoff(found.bracket.floor);
    const float top = takes_all ? floor : Bracket::cutoff(found.bracket.top);
    auto* finalists = reinterpret_cast<Entry*>(stages());
    for_each_listed(size, [&](Entry entry) {
      if (entry.score > top) bitmap().mark(entry.index);
      if (entry.score > floor && entry.score <= top) finalists[atomicInc(&storage_.num_finalists, ~0U)] = entry;
    });
    if (takes_all) return;
    crew_.sync();  // the finalists are gathered
    mark_by_rank(finalists, found.size, wanted);
  }

  // Eight lanes count the rivals that beat one entry.
  __device__ void mark_by_rank(const Entry* entries, int size, int wanted) const {
    constexpr int kLanes = 8;
#pragma unroll 1
    for (int first = crew_.warp() * (Warp::kThreads / kLanes); first < size; first += crew_.threads() / kLanes) {
      const int index = first + Warp::lane() / kLanes;
      const Entry own = entries[lesser(index, size - 1)];
      int better = 0;
#pragma unroll 1
      for (int i = Warp::lane() % kLanes; i < size; i += kLanes) {
        const Entry rival = entries[i];
        better += (rival.score > own.score) | ((rival.score == own.score) & (rival.index < own.index));
      }
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) better += __shfl_xor_sync(Warp::kAll, better, distance);
      if (Warp::lane() % kLanes == 0 && index < size && better < wanted) bitmap().mark(own.index);
    }
    Warp::rejoin();
  }

  Crew crew_;
  int* histogram_;
  Storage& storage_;
  AlignedRow<Score> row_;
  int k_;
  int capacity_;
  Stage stage_;
};

}  // namespace kvsieve::gpu
