// Finds the k best of a row's candidates, with ties going to the lower global position.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/team.cuh"
#include "distributed/gpu/storage.cuh"
#include "distributed/params.h"
#include "select/score_bins.cuh"
#include "select/score_types.cuh"
#include "select/team_select.cuh"

namespace kvsieve::gpu {

using ListSelect = TeamSelect<std::uint64_t>;

struct ListShape {
  int capacity;    // a multiple of four; above k unless all candidates fit
  bool has_fours;  // whether each rank's scores can be loaded four at a time
};

// Works in rounds, of which there is one unless the candidates outgrow shared memory. A round's list has the best
// candidates so far at its head, and then as many fresh ones as fit.
template <int kOwn>
class CandidateSelect {
 public:
  using Storage = CandidateStorage<kOwn>;

  __device__ CandidateSelect(const CandidateParams& params, ListShape shape, Storage& storage, int row)
      : params_(params), shape_(shape), storage_(storage), list_(storage.template list<float>()), row_(row) {}

  // Fills in storage.picked and storage.keys_before, and syncs. Returns the number of picks.
  __device__ int run() {
    // The lengths are loaded along with the scores, which only a short row does not need.
    const RawIndex length = params_.lengths_of(row_).raw_or(Team::thread() < params_.num_ranks, Team::thread(), 0);
    load_round();
    const Team::Scan keys = Team::exclusive_sum(storage_.scan, length.clamped(kMaxRowLength));  // the list is written
    if (Team::thread() < params_.num_ranks) storage_.keys_before[Team::thread()] = keys.before;

    while (true) {
      if (keys.total <= params_.k) favour_all_keys();
      keep(select());
      first_fresh_ += size_ - head_;
      if (first_fresh_ >= params_.num_candidates()) return count_;
      head_ = round_up<int>(params_.k, 4);
      load_round();
      Team::sync();  // the list is written
    }
  }

 private:
  // -1 for an entry that only pads the list.
  __device__ int candidate_at(int entry) const {
    if (entry < head_) return entry < count_ ? storage_.picked[entry] : -1;
    const int candidate = first_fresh_ + entry - head_;
    return candidate < params_.num_candidates() ? candidate : -1;
  }

  // Sets the first `end` entries to score_of(entry, candidate).
  template <class ScoreOf>
  __device__ void fill(int end, ScoreOf score_of) {
    constexpr int kBatch = 4;  // loads in flight
#pragma unroll 1
    for (int first = Team::thread(); first < end; first += kBatch * Team::kThreads) {
      float scores[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int entry = first + i * Team::kThreads;
        const int candidate = entry < end ? candidate_at(entry) : -1;
        scores[i] = candidate >= 0 ? score_of(entry, candidate) : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * Team::kThreads < end) list_[first + i * Team::kThreads] = pickable(scores[i]);
      }
    }
  }

  __device__ void load_round() {
    size_ = lesser(head_ + round_up(params_.num_candidates() - first_fresh_, 4), shape_.capacity);
    if (shape_.has_fours) load_fresh_fours();
    uncounted_ = shape_.has_fours ? head_ : size_;
    fill(uncounted_, [&](int, int candidate) { return params_.score(row_, candidate); });
  }

  __device__ void load_fresh_fours() {
    constexpr int kBatch = 8;  // loads in flight
    constexpr int kStep = 4 * Team::kThreads;
    const int num_fresh = size_ - head_;
#pragma unroll 1
    for (int first = 4 * Team::thread(); first < num_fresh; first += kBatch * kStep) {
      float4 fours[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int fresh = lesser(first + i * kStep, num_fresh - 4);
        fours[i] = *reinterpret_cast<const float4*>(&params_.score(row_, first_fresh_ + fresh));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int fresh = first + i * kStep;
        if (fresh >= num_fresh) break;
        *reinterpret_cast<float4*>(list_ + head_ + fresh) = pickable(fours[i]);
        count_four(storage_.select, pickable(fours[i]));
      }
    }
  }

  // A row of at most k keys gets them all, whatever their scores.
  __device__ void favour_all_keys() {
    storage_.select.take_own_bins();
    uncounted_ = size_;
    fill(size_, [&](int, int candidate) { return params_.local_position(row_, candidate) >= 0 ? 0.0F : -INFINITY; });
    Team::sync();  // the list is written
  }

  // Writes storage.entries and returns their number. The list is in the order of the ranks, which for interleaved keys
  // is not that of positions. So if only some of the threshold's ties fit, a second selection chooses among them.
  __device__ int select() {
    for (bool ties_go_by_position = !params_.is_interleaved;; ties_go_by_position = true) {
      count_scores(storage_.select, list_, uncounted_);
      uncounted_ = size_;
      ListSelect select(storage_.select, list_, size_);
      const float threshold = select.decide(params_.k, true);
      const Selection best{select.write_picks(storage_.entries), threshold};
      if (ties_go_by_position || best.threshold == -INFINITY || count_reaching(best.threshold) == best.count) {
        return best.count;
      }
      rank_ties_by_position(best.threshold);
    }
  }

  __device__ int count_reaching(float threshold) const {
    int count = 0;
#pragma unroll 4
    for (int entry = 4 * Team::thread(); entry < size_; entry += 4 * Team::kThreads) {
      const float4 four = *reinterpret_cast<const float4*>(list_ + entry);
      count += (four.x >= threshold) + (four.y >= threshold) + (four.z >= threshold) + (four.w >= threshold);
    }
    return Team::exclusive_sum(storage_.scan, count).total;  // also orders these reads before the list is rewritten
  }

  // Gives each tie a finite score of its own, which falls with its position, and all others an infinite one.
  __device__ void rank_ties_by_position(float threshold) {
    fill(size_, [&](int entry, int candidate) {
      if (list_[entry] != threshold) return list_[entry] > threshold ? INFINITY : -INFINITY;
      const int local = params_.local_position(row_, candidate);
      return score_of_order(kPositionLimit - params_.global_position(params_.k.quotient(candidate), local, 0));
    });
    Team::sync();  // the list is written
  }

  __device__ void keep(int count) {
    int own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own[i] = Storage::own_pick(i) < count ? candidate_at(storage_.entries[Storage::own_pick(i)]) : -1;
    }
    if (head_ > 0) Team::sync();  // the last round's picks are read
#pragma unroll
    for (int i = 0; i < kOwn; ++i) storage_.picked[Storage::own_pick(i)] = own[i];
    count_ = count;
    Team::sync();  // this round's are written
  }

  const CandidateParams& params_;
  ListShape shape_;
  Storage& storage_;
  float* list_;
  int row_;
  int count_ = 0;        // in storage.picked
  int head_ = 0;         // the entries that are set aside for those
  int first_fresh_ = 0;  // the candidate at entry `head_`
  int uncounted_ = 0;    // the entries before this one are not in the histogram
  int size_ = 0;         // of the list; a multiple of four
};

}  // namespace kvsieve::gpu
