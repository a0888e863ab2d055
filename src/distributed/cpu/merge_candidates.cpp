// merge_candidates on the CPU, a row for each task.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu/threads.h"
#include "distributed/backends.h"
#include "select/cpu_selector.h"

namespace kvsieve::cpu {
namespace {

constexpr float kNoScore = -std::numeric_limits<float>::infinity();

struct Finalist {
  int position;  // global
  int candidate;
};

// The score that a candidate of a long row must reach.
float threshold_of(const CandidateParams& params, int row) {
  const int k = params.k;
  Selector selector(k);
  for (int rank = 0; rank < params.num_ranks; ++rank) {
    selector.offer({params.scores.row(row, rank), static_cast<std::size_t>(k)}, rank * k);
  }
  const Picks best = selector.finish();
  return best.scores.empty() ? std::numeric_limits<float>::lowest() : std::ranges::min(best.scores);
}

// The picks, and any candidates that tie with the last of them, in ascending position.
std::vector<Finalist> find_finalists(const CandidateParams& params, int row) {
  std::vector<int> keys_before(params.num_ranks + 1);
  for (int rank = 0; rank < params.num_ranks; ++rank) {
    keys_before[rank + 1] = keys_before[rank] + params.lengths_of(row).raw(rank).clamped(kMaxRowLength);
  }
  const bool is_short = keys_before.back() <= params.k;
  const float threshold = is_short ? kNoScore : threshold_of(params, row);

  std::vector<Finalist> finalists;
  for (int rank = 0; rank < params.num_ranks; ++rank) {
    const std::int32_t* positions = params.positions.row(row, rank);
    const float* scores = params.scores.row(row, rank);
    for (int i = 0; i < params.k; ++i) {
      if (is_short ? positions[i] >= 0 : scores[i] >= threshold) {
        finalists.push_back({params.global_position(rank, positions[i], keys_before[rank]), rank * params.k + i});
      }
    }
  }
  if (params.is_interleaved) std::ranges::stable_sort(finalists, {}, &Finalist::position);
  return finalists;
}

// Drops the ties that do not fit.
std::vector<Finalist> best_of(const CandidateParams& params, int row, const std::vector<Finalist>& finalists) {
  if (std::ssize(finalists) <= params.k) return finalists;
  std::vector<float> scores(finalists.size());
  std::ranges::transform(finalists, scores.begin(), [&](Finalist one) { return params.score(row, one.candidate); });
  Selector selector(params.k);
  selector.offer(scores, 0);
  std::vector<Finalist> best;
  for (const int index : selector.finish().positions) best.push_back(finalists[index]);
  return best;
}

void write_row(const CandidateParams& params, int row, const std::vector<Finalist>& picks) {
  const int k = params.k;
  std::int32_t* slots = params.out.row(row);
  std::int32_t* positions = params.out_positions.row(row);
  int own = 0;
  for (const Finalist pick : picks) {
    *positions++ = pick.position;
    if (params.k.quotient(pick.candidate) == params.rank) {
      slots[own++] = params.slots.row(row)[params.k.remainder(pick.candidate)];
    }
  }
  std::fill_n(positions, k - std::ssize(picks), -1);
  std::fill(slots + own, slots + k, -1);
  *params.out_counts.row(row) = own;

  if (params.out_scores.data == nullptr) return;
  float* scores = params.out_scores.row(row);
  for (const Finalist pick : picks) *scores++ = params.score(row, pick.candidate);
  std::fill_n(scores, k - std::ssize(picks), kNoScore);
}

}  // namespace

void merge_candidates(const CandidateParams& params, const Context& context) {
  parallel_for(params.num_rows, context.num_threads, [&](std::int64_t task) {
    const int row = static_cast<int>(task);
    write_row(params, row, best_of(params, row, find_finalists(params, row)));
  });
}

}  // namespace kvsieve::cpu
