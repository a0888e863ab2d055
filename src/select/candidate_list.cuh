// A team's working list of candidates, kept in position order, and the ways to cut it down.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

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

// A list lives in shared memory unless k makes it too large.
enum class ListMemory : std::uint8_t { kShared, kGlobal };

// The room for `capacity` candidates, a multiple of four, and the indices of k picks.
KVSIEVE_HOST_DEVICE constexpr int candidate_list_bytes(int capacity, int k) {
  return 8 * capacity + 2 * round_up(k, 8);
}

// The largest shared list that fits in this many bytes.
KVSIEVE_HOST_DEVICE constexpr int shared_list_capacity(std::size_t bytes, int k) {
  return lesser((static_cast<int>(bytes) - candidate_list_bytes(0, k)) / 8 / 4 * 4,
                TeamSelect<std::uint32_t>::kMaxSize);
}

// Methods are called by the whole team unless they say otherwise.
template <ListMemory kMemory>
class CandidateList {
  using Select = TeamSelect<std::conditional_t<kMemory == ListMemory::kShared, std::uint32_t, std::uint64_t>>;

 public:
  static constexpr int kMaxCapacity = Select::kMaxSize;

  // `memory` has candidate_list_bytes() and is aligned to 16.
  __device__ CandidateList(SelectStorage& storage, void* memory, int capacity)
      : storage_(storage), entries_(Candidates::at(memory, capacity)), capacity_(capacity) {}

  __device__ int capacity() const { return capacity_; }
  __device__ const Candidates& entries() const { return entries_; }
  __device__ std::uint16_t* picks() const { return reinterpret_cast<std::uint16_t*>(entries_.tags + capacity_); }

  // Picks the k best of the first `size` entries, which hold no NaN. Syncs before and after.
  __device__ Selection pick_best(int size, int k) const {
    return select(&storage_, entries_.scores, size, k, 2 * capacity_);
  }

  // A score that the k best reach, and only a few others unless they tie. It takes less time than picking them.
  __device__ float near_threshold(int size, int k) const {
    return select(&storage_, entries_.scores, size, k, 0).threshold;
  }

  // Picks every entry that has a key, whatever its score, and returns their number. Syncs before and after.
  __device__ int pick_all(int size) const {
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < size; first += Team::kThreads) {
      Team::sync();  // the entries are written, and the last scan is read
      const int index = first + Team::thread();
      const bool has_key = index < size && entries_.tags[index] >= 0;
      const Team::Scan scan = Team::exclusive_sum(storage_.scan, has_key);
      if (has_key) picks()[count + scan.before] = static_cast<std::uint16_t>(index);
      count += scan.total;
    }
    Team::sync();  // the picks are written
    return count;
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

  // Moves `count` picks to the front and pads them to `size` entries, rounded up to four. Later entries may be written
  // at once.
  __device__ void keep_picks(int count, int size) const {
    for_four_picks<true>(count, size, [&](int i, float4 scores, int4 tags) { entries_.set_four(i, scores, tags); });
  }

  // The same, into other memory.
  __device__ void store_picks(const Candidates& target, int count, int size) const {
    for_four_picks(count, size, [&](int i, float4 scores, int4 tags) { target.set_four(i, scores, tags); });
  }

  // One thread starts to copy an element from global memory into the list. ptx::commit_copies and wait_copies end it.
  template <class T>
  __device__ static void start_loading(T* target, const T* source) {
    if constexpr (kMemory == ListMemory::kShared) {
      ptx::copy_async<sizeof(T)>(target, source);
    } else {
      *target = *source;
    }
  }

  // The same for `count` elements, by threads 0 .. kThreads - 1.
  template <int kThreads, class T>
  __device__ static void start_loading(T* __restrict__ target, const T* __restrict__ source, int count, int thread) {
    constexpr int kUnroll = kMemory == ListMemory::kShared ? 1 : 4;  // plain loads must overlap by hand
#pragma unroll kUnroll
    for (int i = thread; i < count; i += kThreads) start_loading(target + i, source + i);
  }

 private:
  // Those from `count` on may be anything. They were never written, so initcheck would report their read.
  __device__ ushort4 four_picks(int first, int count) const {
    if (!ptx::kForSanitizer) return *reinterpret_cast<const ushort4*>(picks() + first);
    const auto pick = [&](int i) { return picks()[lesser(first + i, count - 1)]; };
    return {pick(0), pick(1), pick(2), pick(3)};
  }

  // The picks go `picks_offset` words after the scores, or nowhere if that is 0.
  // One copy of the code for all callers: the last selection of a call then finds it in the instruction cache.
  __device__ __noinline__ static Selection select(SelectStorage* storage, float* scores, int size, int k,
                                                  int picks_offset) {
    __builtin_assume(__isShared(storage));
    __builtin_assume(kMemory == ListMemory::kShared ? __isShared(scores) : __isGlobal(scores));
    Team::sync();  // the entries are written
    if ((size & 3) != 0) {
      if (Team::thread() < (-size & 3)) scores[size + Team::thread()] = -INFINITY;
      Team::sync();  // so is the padding, which a copy in flight could have overwritten before
    }
    return Select(*storage, scores, size)
        .pick(k, reinterpret_cast<std::uint16_t*>(scores + picks_offset), picks_offset > 0);
  }

  SelectStorage& storage_;
  Candidates entries_;
  int capacity_;
};

}  // namespace kvsieve::gpu
