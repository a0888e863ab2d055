// Exact top-k for a small k and short rows, with one block of one to eight warps for each row.
//
// A row is dealt out to the threads, and each finds the best of its scores. All picks are with the k threads whose best
// ranks highest, and reach the lowest of those. That usually leaves few more than k to rank against each other.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "common/launch.cuh"
#include "common/portability.h"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "select/score_bins.cuh"
#include "select/score_types.cuh"
#include "topk/gpu/results.cuh"
#include "topk/params.h"

namespace kvsieve::gpu {

inline constexpr int kMaxTournamentK = 64;
inline constexpr int kMaxTournamentThreads = 256;
inline constexpr int kTournamentScores = Warp::kThreads;  // the most for each thread

// A score and its position, of which no two are equal. The better one is greater, and 0 stands for none.
using Entrant = std::uint64_t;

__device__ __forceinline__ Entrant entrant(float score, int position) {
  return Entrant{static_cast<std::uint32_t>(score_order(score)) ^ 0x80000000U} << 32 |
         static_cast<std::uint32_t>(~position);
}

__device__ __forceinline__ int position_of(Entrant entrant) { return static_cast<int>(~entrant); }

// The entrants follow this: one for each thread, and later those that reach the floor.
struct alignas(16) TournamentStorage {
  Entrant winners[kMaxTournamentK];  // best first
  int picks[kMaxTournamentK];
  int num_finalists;

  static std::size_t bytes(int threads, int width, int k) {
    return sizeof(TournamentStorage) + sizeof(Entrant) * greater(threads, k * ceil_div(width, threads));
  }
};

// Every method is called by the whole block, whose size is a power of two and at least k.
template <class Score>
class Tournament {
 public:
  __device__ Tournament(TournamentStorage& storage, const SelectionParams& params, int row)
      : storage_(storage), params_(params), row_(row) {
    const ScoreRow scores = params.score_row(row);
    scores_ = static_cast<const Score*>(params.scores) + scores.offset;
    length_ = scores.length;
  }

  // Leaves the picks in the storage, ascending, and returns their number. Only `looks_up` leaves out unseen positions.
  __device__ int pick(bool looks_up) const {
    Entrant best = 0;
    if (looks_up || length_ <= params_.k) {
#pragma unroll 1
      for (int position = thread(); position < length_; position += threads())
        best = greater(best, read(position, looks_up));
    } else {
      best = own_best();
    }
    entrants()[thread()] = best;
    if (thread() == 0) storage_.num_finalists = 0;
    const int num_winners = lesser(__syncthreads_count(best != 0), params_.k);
    rank(threads());

    const Entrant floor = num_winners == params_.k ? storage_.winners[num_winners - 1] : 1;
#pragma unroll 1
    for (int i = Warp::index(); i < num_winners; i += threads() / Warp::kThreads) {
      const int position = (position_of(storage_.winners[i]) & (threads() - 1)) + Warp::lane() * threads();
      const Entrant finalist = position < length_ ? read(position, looks_up) : 0;
      if (finalist >= floor) entrants()[atomicAdd(&storage_.num_finalists, 1)] = finalist;
    }
    __syncthreads();  // the finalists are gathered
    const int count = lesser(storage_.num_finalists, params_.k);
    rank(storage_.num_finalists);

    if (thread() < count) {
      const int position = position_of(storage_.winners[thread()]);
      int before = 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i) before += position_of(storage_.winners[i]) < position;
      storage_.picks[before] = position;
    }
    __syncthreads();  // the picks are written
    return count;
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  __device__ Entrant* entrants() const { return reinterpret_cast<Entrant*>(&storage_ + 1); }

  // A row of at most k scores is all ties.
  __device__ Entrant read(int position, bool looks_up) const {
    if (looks_up && !params_.result_map(row_).sees(position)) return 0;
    const float score = length_ > params_.k ? pickable(static_cast<float>(scores_[position])) : 0.0F;
    return score > -INFINITY || params_.fills ? entrant(score, position) : 0;
  }

  __device__ Entrant own_best() const {
    constexpr int kBatch = 16;
    float best = -INFINITY;
    int best_position = thread();
#pragma unroll 1
    for (int first = thread(); first < length_; first += kBatch * threads()) {
      Score scores[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) scores[i] = scores_[lesser(first + i * threads(), length_ - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i * threads();
        if (position<length_&& static_cast<float>(scores[i])> best) {
          best = static_cast<float>(scores[i]);
          best_position = position;
        }
      }
    }
    return best > -INFINITY || (params_.fills && thread() < length_) ? entrant(best, best_position) : 0;
  }

  // Writes the k best of the first `count` entrants to the winners, and syncs.
  __device__ void rank(int count) const {
#pragma unroll 1
    for (int own = thread(); own < count; own += threads()) {
      const Entrant mine = entrants()[own];
      int better = (count & 1) != 0 && entrants()[count - 1] > mine;
#pragma unroll 4
      for (int i = 0; i < count / 2; ++i) {
        const ulonglong2 rivals = reinterpret_cast<const ulonglong2*>(entrants())[i];
        better += (rivals.x > mine) + (rivals.y > mine);
      }
      if (mine != 0 && better < params_.k) storage_.winners[better] = mine;
    }
    __syncthreads();
  }

  TournamentStorage& storage_;
  const SelectionParams& params_;
  int row_;
  const Score* scores_;
  int length_;
};

template <class Score>
__global__ void __launch_bounds__(kMaxTournamentThreads, 4)
    tournament_kernel(const __grid_constant__ SelectionParams params) {
  auto& storage = dynamic_shared<TournamentStorage>();
  ptx::let_next_kernel_launch();
  ptx::wait_for_earlier_kernels();

  const int row = static_cast<int>(blockIdx.x);
  const Tournament<Score> tournament(storage, params, row);
#pragma unroll 1
  for (bool looks_up = false;; looks_up = true) {
    const int count = tournament.pick(looks_up);
    const bool met_unseen = write_results(params, row, count, [&](int i) { return storage.picks[i]; });
    if (looks_up || params.table.entries.data == nullptr || __syncthreads_or(met_unseen) == 0) return;
  }
}

}  // namespace kvsieve::gpu
