// Exact top-k of any number of scores in global memory, by one team.
//
// Only scores that reach a bound enter the list. The bound is guessed from a sample, so that little more than k do and
// one selection is enough. The result shows whether the guess held; if not, the scores are read again without it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/portability.h"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "select/candidate_list.cuh"
#include "select/score_bins.cuh"
#include "select/score_filter.cuh"

namespace kvsieve::gpu {

// Every score that can be picked reaches this bound.
inline constexpr float kNoBound = -FLT_MAX;

// What a later score must reach to displace one of these picks. After a threshold of infinity it is NaN.
__device__ __forceinline__ float bound_after(const Selection& best, int k) {
  return best.count == k ? score_of_order(score_order(best.threshold) + 1) : kNoBound;
}

// Four scores for a list, of which the first `size` count. NaN and the others become -inf.
__device__ __forceinline__ float4 pickable(float4 four, int size) {
  const auto clean = [&](float score, int i) { return i < size ? fmaxf(score, -INFINITY) : -INFINITY; };
  return {clean(four.x, 0), clean(four.y, 1), clean(four.z, 2), clean(four.w, 3)};
}

// Scores in position order. The arrays are aligned to 16 bytes and can be read up to a multiple of four.
struct ScoreStream {
  const float* scores;
  const int* tags;  // or null, for tags that count up from `first_tag`
  int first_tag;
  int size;

  // Candidates that come before the stream: a multiple of four, at most k rounded up to one, and none of them NaN.
  Candidates earlier;
  int num_earlier;
  float bound;  // no lower score of the stream can be a pick
};

struct StreamStorage {
  SelectStorage select;
  Team::ScanStorage scans[2];
};

// Every method is called by the whole team.
class StreamSelect {
 public:
  using List = CandidateList<ListMemory::kShared>;

  KVSIEVE_HOST_DEVICE static constexpr int min_capacity(int k) { return greater(round_up(k, 4) + 1024, kSampleSize); }

  // Leaves the picks in List(storage->select, list_memory, capacity). Syncs before and after. It is not inlined, so
  // that none of its values hold registers while a caller scores.
  __device__ __noinline__ static Selection pick(StreamStorage* storage, void* list_memory, int capacity, int k,
                                                ScoreStream stream) {
    __builtin_assume(__isShared(storage));
    __builtin_assume(__isShared(list_memory));
    __builtin_assume(__isGlobal(stream.scores));
    return StreamSelect(*storage, List(storage->select, list_memory, capacity), k).run(stream);
  }

 private:
  enum class Attempt : std::uint8_t { kBoundAlone, kGuess, kSure };

  static constexpr int kSampleSize = 4 * Team::kThreads;
  static constexpr int kGaveUp = -1;

  __device__ StreamSelect(StreamStorage& storage, const List& list, int k) : storage_(storage), list_(list), k_(k) {}

  __device__ Selection run(const ScoreStream& stream) const {
    Team::sync();  // the list is free
    const bool fits = stream.num_earlier + stream.size <= list_.capacity();
    if (fits && stream.bound == kNoBound) return pick_from(load_all(stream));

    // A bound from earlier scores is tried first. It serves unless the scores rise.
    Attempt attempt = stream.bound == kNoBound ? Attempt::kGuess : Attempt::kBoundAlone;
    while (true) {
      const float guess = attempt == Attempt::kGuess ? guess_bound(stream) : kNoBound;
      const bool uses_guess = guess > stream.bound;
      const int size = load_passing(stream, uses_guess ? guess : stream.bound, attempt == Attempt::kBoundAlone);
      if (size != kGaveUp) {
        const Selection best = pick_from(size);
        if (!uses_guess || (best.count == k_ && best.threshold >= guess)) return best;
      }
      attempt = attempt == Attempt::kBoundAlone ? Attempt::kGuess : Attempt::kSure;
    }
  }

  __device__ Selection pick_from(int size) const {
    return size > 0 ? list_.pick_best(size, k_) : Selection{0, -INFINITY};
  }

  __device__ void start_loading_earlier(const ScoreStream& stream) const {
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < stream.num_earlier; i += 4 * Team::kThreads) {
      ptx::copy_async<16>(list_.entries().scores + i, stream.earlier.scores + i);
      ptx::copy_async<16>(list_.entries().tags + i, stream.earlier.tags + i);
    }
  }

  __device__ static void finish_loading() {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  __device__ int load_all(const ScoreStream& stream) const {
    start_loading_earlier(stream);
    const Candidates target = list_.entries().from(stream.num_earlier);
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < stream.size; i += 4 * Team::kThreads) {
      ptx::copy_async<16>(target.scores + i, stream.scores + i);
      const int tag = stream.first_tag + i;
      if (stream.tags != nullptr) {
        ptx::copy_async<16>(target.tags + i, stream.tags + i);
      } else {
        *reinterpret_cast<int4*>(target.tags + i) = {tag, tag + 1, tag + 2, tag + 3};
      }
    }
    finish_loading();
#pragma unroll 1
    for (int i = 4 * Team::thread(); i < stream.size; i += 4 * Team::kThreads) {
      float4& four = *reinterpret_cast<float4*>(target.scores + i);
      four = pickable(four, stream.size - i);
    }
    return stream.num_earlier + round_up(stream.size, 4);
  }

  // A score that more than k of the stream very likely reach: four standard deviations more.
  __device__ float guess_bound(const ScoreStream& stream) const {
    const float expected = __fdividef(static_cast<float>(k_ * kSampleSize), static_cast<float>(stream.size));
    const int rank = static_cast<int>(expected + 4.0F * __fsqrt_rn(expected)) + 4;
    const unsigned spacing = stream.size / kSampleSize;
    if (spacing == 0 || rank >= kSampleSize) return kNoBound;

    // Four scores from each of equal parts, at scattered places so that no period in the scores lines up with them.
    const unsigned part = static_cast<unsigned>(Team::thread()) * (stream.size / 4U) / Team::kThreads;
    const unsigned group = part + __umulhi(Team::thread() * 0x9e3779b9U, spacing);
    const float4 sample = reinterpret_cast<const float4*>(stream.scores)[group];
    reinterpret_cast<float4*>(list_.entries().scores)[Team::thread()] = pickable(sample, 4);
    return list_.pick_best(kSampleSize, rank).threshold;
  }

  // Fetches the scores of entries begin .. end, whose tags so far are indices into the stream.
  __device__ void fetch(const ScoreStream& stream, int begin, int end) const {
    const Candidates& entries = list_.entries();
    Team::sync();  // the indices are written
#pragma unroll 2
    for (int i = begin + Team::thread(); i < end; i += Team::kThreads) {
      const int index = entries.tags[i];
      ptx::copy_async<4>(entries.scores + i, stream.scores + index);
      if (stream.tags != nullptr) {
        ptx::copy_async<4>(entries.tags + i, stream.tags + index);
      } else {
        entries.tags[i] = stream.first_tag + index;
      }
    }
    finish_loading();
  }

  // Fills the list with the earlier candidates and the scores that reach the bound, and returns its size. When it
  // overflows, this gives up or else cuts it down to k and raises the bound.
  __device__ int load_passing(const ScoreStream& stream, float bound, bool gives_up) const {
    ScoreFilter filter;
    const auto load = [&](int first) {
      const int run = first + ScoreFilter::run() * ScoreFilter::kRunScores;
      filter.load(stream.scores + run, stream.size - run);
    };
    load(0);
    start_loading_earlier(stream);

    int fetched = stream.num_earlier;
    int size = fetched;
    int turn = 0;
#pragma unroll 1
    for (int next = 0; next < stream.size; turn ^= 1) {
      const std::uint32_t mask = filter.passing(bound);
      load(next + ScoreFilter::kTeamScores);
      const Team::Scan scan = Team::exclusive_sum(storage_.scans[turn], __popc(mask));
      const bool overflows = size + scan.total > list_.capacity();
      if (overflows && gives_up) {
        finish_loading();
        Team::sync();  // nothing more lands in the list
        return kGaveUp;
      }
      const bool fits = size + scan.before + __popc(mask) <= list_.capacity();
      ScoreFilter::write_indices(fits ? mask : 0, next + ScoreFilter::kOwnScores * Team::thread(),
                                 list_.entries().tags + size + scan.before);
      if (!overflows) {
        size += scan.total;
        next += ScoreFilter::kTeamScores;
        continue;
      }

      const int taken = Team::exclusive_sum(storage_.scans[turn ^ 1], fits ? 1 << 16 | __popc(mask) : 0).total;
      size += taken & 0xffff;
      next += (taken >> 16) * ScoreFilter::kOwnScores;
      fetch(stream, fetched, size);
      const Selection best = list_.pick_best(size, k_);
      fetched = size = round_up(best.count, 4);
      list_.keep_picks(best.count, size);
      const float raised = bound_after(best, k_);
      if (!(raised <= bound)) bound = raised;
      load(next);
    }
    fetch(stream, fetched, size);
    return size;
  }

  StreamStorage& storage_;
  List list_;
  int k_;
};

}  // namespace kvsieve::gpu
