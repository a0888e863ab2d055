// Picks over keys that are spread over several ranks. The caller moves the candidates between them.
#pragma once

#include <cstdint>
#include <optional>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

inline constexpr int kMaxRanks = 64;

// What index_topk gave each rank for its own keys, on one device. Positions and lengths count that rank's keys alone.
struct RankCandidates {
  Tensor positions{};  // int32 [ranks, rows, k]: each rank's out_positions
  Tensor scores{};     // float32 [ranks, rows, k]: its out_scores
  Tensor lengths{};    // int32 or int64 [ranks, rows]: its seq_lens
  Tensor slots{};      // int32 [rows, k]: this rank's result
  std::int64_t rank = 0;

  // A request's keys are dealt to the ranks in turn, so many at a time. Without it, each rank's follow the last one's.
  std::optional<std::int64_t> interleave{};
};

struct MergedPicks {
  Tensor out{};            // int32 [rows, k]: the slots of this rank's picks in ascending position, then -1
  Tensor out_counts{};     // int32 [rows]: how many those are
  Tensor out_positions{};  // int32 [rows, k]: all ranks' picks as positions in the whole request, ascending, then -1
  Tensor out_scores{};     // optional, float32 [rows, k]: the scores of out_positions, then -inf
};

// Picks what index_topk would pick from all the ranks' keys in one cache. It needs no workspace.
void merge_candidates(const RankCandidates& candidates, const MergedPicks& picks, const Context& context = {});

// Throws what merge_candidates would for these arguments, and reads no tensor. A rank can so fail before it sends.
void check_merge_candidates(const RankCandidates& candidates, const MergedPicks& picks);

}  // namespace kvsieve
