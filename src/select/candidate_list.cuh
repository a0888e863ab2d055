// A team's working list of candidates in shared memory, kept in position order, and the ways to cut it down.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/team_select.cuh"

namespace kvsieve::gpu {

// Scores, each with a tag that names its key. A score of -inf with tag -1 is a placeholder, and is never picked.
struct Candidates {
  float* scores;
  int* tags;

  // `capacity` scores and then as many tags.
  KVSIEVE_HOST_DEVICE static Candidates at(void* memory, int capacity) {
    return {static_cast<float*>(memory), static_cast<int*>(memory) + capacity};
  }

  __device__ Candidates from(int index) const { return {scores + index, tags + index}; }

  __device__ void set(int index, float score, int tag) const {
    scores[index] = score;
    tags[index] = tag;
  }

  __device__ void get(int index, float& score, int& tag) const {
    score = scores[index];
    tag = tags[index];
  }

  // The entry is aligned to 16 bytes.
  __device__ void set_four(int index, float4 four_scores, int4 four_tags) const {
    *reinterpret_cast<float4*>(scores + index) = four_scores;
    *reinterpret_cast<int4*>(tags + index) = four_tags;
  }
};

// Methods are called by the whole team unless they say otherwise.
class CandidateList {
  using Select = TeamSelect<std::uint32_t>;

 public:
  static constexpr int kMaxCapacity = Select::kMaxSize;

  // The room for `capacity` candidates, a multiple of four, and the indices of k picks.
  KVSIEVE_HOST_DEVICE static constexpr int bytes(int capacity, int k) { return 8 * capacity + 2 * round_up(k, 8); }

  // The largest that fits in this many bytes.
  KVSIEVE_HOST_DEVICE static constexpr int capacity_in(std::size_t room, int k) {
    return lesser((static_cast<int>(room) - bytes(0, k)) / 8 / 4 * 4, int{kMaxCapacity});
  }

  // `memory` is aligned to 16 bytes.
  __device__ CandidateList(SelectStorage& storage, void* memory, int capacity)
      : CandidateList(storage, Candidates::at(memory, capacity), capacity, static_cast<int*>(memory) + 2 * capacity) {}

  // A list in what follows so many entries.
  __device__ CandidateList after(int size, SelectStorage& storage) const {
    return {storage, entries_.from(size), capacity_ - size, picks_};
  }

  __device__ SelectStorage& storage() const { return *storage_; }
  __device__ int capacity() const { return capacity_; }
  __device__ const Candidates& entries() const { return entries_; }
  __device__ std::uint16_t* picks() const { return picks_; }

  // By any thread. Writes an entry and counts it, which saves the selection a pass.
  __device__ void add(int index, float score, int tag) const {
    entries_.set(index, score, tag);
    FixedBins::count(storage_->histogram, score);
  }

  // Picks the k best of the first `size` entries, which hold no NaN. Those from `uncounted` on, a multiple of four or
  // the size, have been counted. Syncs before and after.
  __device__ Selection pick_best(int size, int k, int uncounted) const {
    return select(storage_, entries_.scores, size, k, uncounted, picks_);
  }
  __device__ Selection pick_best(int size, int k) const { return pick_best(size, k, size); }

  // A score that the k best of counted entries reach, and only a few others unless they tie. It takes less time than
  // picking them.
  __device__ float near_threshold(int size, int k) const {
    return select(storage_, entries_.scores, size, k, 0, nullptr).threshold;
  }

  // Calls visit(i, scores, tags) for picks i .. i + 3, for each multiple of four below `size`. Those from `count` on
  // are placeholders. With kInPlace, `visit` may write these entries.
  template <bool kInPlace = false, class Visit>
  __device__ void for_four_picks(int count, int size, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < size; first += 4 * Team::kThreads) {
      const int i = first + 4 * Team::thread();
      float4 scores{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      int4 tags{-1, -1, -1, -1};
      if (i < count) {
        const ushort4 indices = four_picks(i, count);
        entries_.get(indices.x, scores.x, tags.x);
        if (i + 1 < count) entries_.get(indices.y, scores.y, tags.y);
        if (i + 2 < count) entries_.get(indices.z, scores.z, tags.z);
        if (i + 3 < count) entries_.get(indices.w, scores.w, tags.w);
      }
      // Pick i never lies before entry i, so only this batch can still need the entries that it overwrites.
      if (kInPlace) Team::sync();
      if (i < size) visit(i, scores, tags);
    }
  }

  // Moves `count` picks to the front, pads them to a multiple of four and returns that size. With kCounts they are
  // counted again. Later entries may be written at once.
  template <bool kCounts = false>
  __device__ int keep_picks(int count) const {
    for_four_picks<true>(count, count, [&](int i, float4 scores, int4 tags) {
      entries_.set_four(i, scores, tags);
      if (kCounts) count_four(*storage_, scores);
    });
    if (kCounts) Warp::rejoin();
    return round_up(count, 4);
  }

  // Copies them to other memory, and pads them to `size` entries, rounded up to four.
  __device__ void store_picks(const Candidates& target, int count, int size) const {
    for_four_picks(count, size, [&](int i, float4 scores, int4 tags) { target.set_four(i, scores, tags); });
  }

 private:
  __device__ CandidateList(SelectStorage& storage, Candidates entries, int capacity, void* picks)
      : storage_(&storage), entries_(entries), capacity_(capacity), picks_(static_cast<std::uint16_t*>(picks)) {}

  // Those from `count` on may be anything. They were never written, so initcheck would report their read.
  __device__ ushort4 four_picks(int first, int count) const {
    if (!ptx::kForSanitizer) return *reinterpret_cast<const ushort4*>(picks() + first);
    const auto pick = [&](int i) { return picks()[lesser(first + i, count - 1)]; };
    return {pick(0), pick(1), pick(2), pick(3)};
  }

  // One copy of the code for all callers: the last selection of a call then finds it in the instruction cache.
  __device__ __noinline__ static Selection select(SelectStorage* storage, float* scores, int size, int k, int uncounted,
                                                  std::uint16_t* picks) {
    __builtin_assume(__isShared(storage));
    __builtin_assume(__isShared(scores));
    if (uncounted > 0) {
      Team::sync();  // the entries are written
      if ((size & 3) != 0) {
        if (Team::thread() < (-size & 3)) scores[size + Team::thread()] = -INFINITY;
        Team::sync();  // so is the padding, which a copy in flight could have overwritten before
      }
      count_scores(*storage, scores, uncounted);
    }
    Select select(*storage, scores, size);
    const float threshold = select.decide(k, picks != nullptr);
    if (picks == nullptr) return {0, threshold};
    __builtin_assume(__isShared(picks));
    return {select.write_picks(picks), threshold};
  }

  SelectStorage* storage_;
  Candidates entries_;
  int capacity_;
  std::uint16_t* picks_;
};

}  // namespace kvsieve::gpu
