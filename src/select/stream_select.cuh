// Exact top-k of any number of scores in global memory, by one team.
//
// Only scores that beat a cutoff enter the list. The cutoff is guessed from a sample, so that little more than k do and
// one selection is enough. The result shows whether the guess held; if not, the scores are read again without it.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/candidate_list.cuh"
#include "select/score_filter.cuh"
#include "select/score_types.cuh"

namespace kvsieve::gpu {

// Scores in position order.
template <class Score>
struct ScoreStream {
  const Score* scores = nullptr;
  int size = 0;
  int first_tag = 0;  // tags count up from this one
  const int* tags =
      nullptr;  // or are these; then both arrays are aligned to 16 bytes and the size is a multiple of four

  // Candidates that come before the stream: a multiple of four, at most k rounded up to one, and none of them NaN.
  Candidates earlier{};
  int num_earlier = 0;
  float cutoff = -INFINITY;  // a score of the stream must beat this to be a pick
};

inline constexpr int kStreamSampleSize = 4 * Team::kThreads;

KVSIEVE_HOST_DEVICE constexpr int min_stream_capacity(int k) {
  return greater(round_up(k, 4) + 384, kStreamSampleSize);
}

// Every method is called by the whole team. kFetchesEarly fetches each pass's candidates before it reads on, while they
// are still cached. That suits a team whose SM has other work, and rows that together pass L2.
template <class Score, bool kFetchesEarly = false>
class StreamSelect {
 public:
  // Leaves the picks in a list that was made from its memory and capacity. Syncs before and after.
  __device__ static Selection pick(const CandidateList& list, int k, const ScoreStream<Score>& stream) {
    return pick(&list.storage(), list.entries().scores, list.capacity(), k, stream);
  }

  // Fills a free list with counted entries, among which are the k best, and returns their number. The team must sync
  // before it reads them. The stream has no earlier candidates.
  __device__ static int gather(const CandidateList& list, int k, const ScoreStream<Score>& stream) {
    const StreamSelect select(list, k, stream);
    return select.fits() ? select.load_all() : list.keep_picks<true>(pick(list, k, stream).count);
  }

 private:
  using Filter = ScoreFilter<Score>;
  using Four = FourScores<Score>;

  enum class Attempt { kKnownCutoff, kGuess, kSure };
  static constexpr int kGaveUp = -1;

  // It is not inlined, so that none of its values hold registers while a caller scores.
  __device__ __noinline__ static Selection pick(SelectStorage* storage, void* list_memory, int capacity, int k,
                                                ScoreStream<Score> stream) {
    __builtin_assume(__isShared(storage));
    __builtin_assume(__isShared(list_memory));
    __builtin_assume(__isGlobal(stream.scores));
    return StreamSelect(CandidateList(*storage, list_memory, capacity), k, stream).run();
  }

  // The stream is read in aligned fours. The few scores before and after those always enter the list, as a four each.
  __device__ StreamSelect(const CandidateList& list, int k, const ScoreStream<Score>& stream)
      : list_(list), k_(k), stream_(stream) {
    head_ = lesser(static_cast<int>(-reinterpret_cast<std::uintptr_t>(stream.scores) / sizeof(Score) % 4), stream.size);
    tail_ = (stream.size - head_) & 3;
    stream_.scores += head_;
    stream_.first_tag += head_;
    stream_.size -= head_ + tail_;
  }

  __device__ Selection run() const {
    Team::sync();  // the list is free
    const bool has_cutoff = stream_.cutoff > -INFINITY;
    if (!has_cutoff && fits()) return list_.pick_best(load_all(), k_, stream_.num_earlier);

    // A cutoff from earlier scores is tried first. It serves unless the scores rise.
    Attempt attempt = has_cutoff ? Attempt::kKnownCutoff : Attempt::kGuess;
    while (true) {
      const float guess = attempt == Attempt::kGuess ? guess_cutoff() : -INFINITY;
      const int size = load_passing(fmaxf(guess, stream_.cutoff), attempt == Attempt::kKnownCutoff);
      if (size != kGaveUp) {
        const Selection best = list_.pick_best(size, k_);
        if (guess <= stream_.cutoff || best.cutoff(k_) > guess) return best;
      }
      attempt = attempt == Attempt::kKnownCutoff ? Attempt::kGuess : Attempt::kSure;
    }
  }

  __device__ int front_size() const { return stream_.num_earlier + (head_ > 0 ? 4 : 0); }
  __device__ int room() const { return list_.capacity() - 4; }
  __device__ bool fits() const { return front_size() + stream_.size <= room(); }

  // Puts scores first .. first + count in the four entries from `target` on.
  __device__ void load_edge(int target, int first, int count, bool counts) const {
    if (count == 0 || Team::thread() < Team::kThreads - 4) return;
    const int i = Team::thread() & 3;
    const float score = i < count ? pickable(static_cast<float>(stream_.scores[first + i])) : -INFINITY;
    list_.entries().set(target + i, score, stream_.first_tag + first + i);
    if (counts) FixedBins::count(list_.storage().histogram, score);
  }

  __device__ void start_loading_front(bool counts_head = false) const {
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < stream_.num_earlier; i += 4 * Team::kThreads) {
      ptx::copy_async<16>(list_.entries().scores + i, stream_.earlier.scores + i);
      ptx::copy_async<16>(list_.entries().tags + i, stream_.earlier.tags + i);
    }
    load_edge(stream_.num_earlier, -head_, head_, counts_head);
  }

  // Returns the list's size.
  __device__ int finish_loading(int size, bool counts_tail = false) const {
    load_edge(size, stream_.size, tail_, counts_tail);
    wait_for_copies();
    return size + (tail_ > 0 ? 4 : 0);
  }

  __device__ static void wait_for_copies() {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  // It counts all but the earlier candidates.
  __device__ int load_all() const {
    constexpr int kBatch = 4;
    const Candidates target = list_.entries().from(front_size());
    const int num_fours = stream_.size >> 2;
    start_loading_front(true);
#pragma unroll 1
    for (int i = 4 * Team::thread(); stream_.tags != nullptr && i < stream_.size; i += 4 * Team::kThreads) {
      ptx::copy_async<16>(target.tags + i, stream_.tags + i);
    }
#pragma unroll 1
    for (int first = 0; first < num_fours; first += kBatch * Team::kThreads) {
      const int own_first = first + Team::thread();
      const Four* source = reinterpret_cast<const Four*>(stream_.scores) + own_first;
      Four fours[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j * Team::kThreads < num_fours - own_first) fours[j] = source[j * Team::kThreads];
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j * Team::kThreads >= num_fours - first) break;
        const int i = own_first + j * Team::kThreads;
        const int tag = stream_.first_tag + 4 * i;
        float4 four{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        if (i < num_fours) {
          if (stream_.tags == nullptr) reinterpret_cast<int4*>(target.tags)[i] = {tag, tag + 1, tag + 2, tag + 3};
          reinterpret_cast<float4*>(target.scores)[i] = four = pickable(fours[j].widened());
        }
        count_four(list_.storage(), four, i < num_fours);
      }
    }
    return finish_loading(front_size() + stream_.size, true);
  }

  // A cutoff that more than k of the stream very likely beat: four standard deviations more.
  __device__ float guess_cutoff() const {
    const float expected = __fdividef(static_cast<float>(k_ * kStreamSampleSize), static_cast<float>(stream_.size));
    const int rank = lesser(static_cast<int>(expected + 4.0F * expected * rsqrtf(expected) + 4.0F), k_);
    const unsigned spacing = static_cast<unsigned>(stream_.size) / kStreamSampleSize;
    if (spacing == 0 || rank >= kStreamSampleSize) return -INFINITY;

    // Four scores from each of equal parts, at scattered places so that no period in the scores lines up with them.
    const unsigned part = threadIdx.x * (stream_.size / 4U) / Team::kThreads;
    const Four sample =
        reinterpret_cast<const Four*>(stream_.scores)[part + __umulhi(threadIdx.x * 0x9e3779b9U, spacing)];
    reinterpret_cast<float4*>(list_.entries().scores)[Team::thread()] = pickable(sample.widened());
    count_four(list_.storage(), pickable(sample.widened()));
    return just_below(list_.near_threshold(kStreamSampleSize, rank));
  }

  // kThreads neighbouring threads fetch the scores of entries begin .. end, whose tags so far count up as the stream's
  // would.
  template <int kThreads>
  __device__ void fetch(int begin, int end) const {
    constexpr int kBatch = kFetchesEarly ? 2 : 4;
    const Candidates& entries = list_.entries();
    const Score* scores = stream_.scores - stream_.first_tag;
#pragma unroll 1
    for (int first = begin + Team::thread() % kThreads; first < end; first += kBatch * kThreads) {
      int indices[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        indices[j] = first + j * kThreads < end ? entries.tags[first + j * kThreads] : stream_.first_tag;
      }
      Score loaded[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int i = first + j * kThreads;
        if constexpr (sizeof(Score) == sizeof(float)) {
          if (i < end) ptx::copy_async<4>(entries.scores + i, scores + indices[j]);
          if (i < end && stream_.tags != nullptr) ptx::copy_async<4>(entries.tags + i, stream_.tags + indices[j]);
        } else {
          loaded[j] = scores[indices[j]];
        }
      }
#pragma unroll
      for (int j = 0; j < kBatch && sizeof(Score) < sizeof(float); ++j) {
        if (first + j * kThreads < end) entries.scores[first + j * kThreads] = static_cast<float>(loaded[j]);
      }
    }
  }

  // Fills the list with the scores that beat the cutoff, and returns its size. When it overflows, this gives up or else
  // cuts it down to k and raises the cutoff.
  __device__ int load_passing(float cutoff, bool gives_up) const {
    start_loading_front();
    int size = front_size();
#pragma unroll 1
    for (int next = 0;;) {
      const int fetched = size;
      mark_passing(cutoff, next, size);
      if (next < stream_.size && gives_up) {
        wait_for_copies();
        Team::sync();  // nothing more lands in the list
        return kGaveUp;
      }
      if (!kFetchesEarly) {
        Team::sync();  // the tags are written
        fetch<Team::kThreads>(fetched, size);
      }
      if (next >= stream_.size) return finish_loading(size);

      wait_for_copies();
      const Selection best = list_.pick_best(size, k_);
      size = list_.keep_picks(best.count);
      cutoff = fmaxf(cutoff, best.cutoff(k_));
    }
  }

  // Appends the tags of the scores from `next` on that beat the cutoff, until the stream ends or the list is full.
  __device__ void mark_passing(float cutoff, int& next, int& size) const {
    Filter filter;
    const auto load = [&](int first) {
      const int run = first + Filter::run() * Filter::kRunScores;
      filter.load(stream_.scores + run, stream_.size - run);
    };
    load(next);
#pragma unroll 1
    for (int turn = 0; next < stream_.size; turn ^= 1) {
      const std::uint32_t mask = filter.passing(cutoff);
      const bool has_more = next + Filter::kTeamScores < stream_.size;
      if (!kFetchesEarly && has_more) load(next + Filter::kTeamScores);
      const Team::Scan scan = Team::exclusive_sum(list_.storage().scans[1 + turn], __popc(mask));
      const bool fits = size + scan.before + __popc(mask) <= room();
      Filter::write_indices(fits ? mask : 0, stream_.first_tag + next + Filter::kOwnScores * Team::thread(),
                            list_.entries().tags + size + scan.before);
      if (kFetchesEarly) {
        __syncwarp();
        fetch<Warp::kThreads>(size + Warp::from_lane(scan.before, 0),
                              size + __reduce_max_sync(Warp::kAll, fits ? scan.before + __popc(mask) : 0));
        filter = {};  // frees its registers until now
        if (has_more) load(next + Filter::kTeamScores);
      }
      if (size + scan.total > room()) {
        const int taken = Team::exclusive_sum(list_.storage().scans[2 - turn], fits ? 1 << 16 | __popc(mask) : 0).total;
        size += taken & 0xffff;
        next += (taken >> 16) * Filter::kOwnScores;
        return;
      }
      size += scan.total;
      next += Filter::kTeamScores;
    }
  }

  CandidateList list_;
  int k_;
  ScoreStream<Score> stream_;  // its aligned fours
  int head_;
  int tail_;
};

}  // namespace kvsieve::gpu
