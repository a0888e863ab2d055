#include "distributed/arguments.h"

#include <algorithm>
#include <cstdint>

#include "base/checks.h"
#include "base/overlap.h"
#include "cuda/value_checks.h"

namespace kvsieve {
namespace {

template <class T>
RankRows<T> rows_of(const Argument& argument) {
  auto* data = static_cast<T*>(argument.tensor().data);
  if (argument.tensor().rank == 3) return {data, argument.stride(1), argument.stride(0)};
  return {data, argument.stride(0)};
}

void check_outputs(const Argument& slots, const MergedPicks& picks, CandidateParams& params) {
  const int k = params.k;
  const auto output = [&](const char* name, const Tensor& tensor, DType dtype) {
    return slots.sibling(name, tensor)
        .dtype({dtype})
        .shape({params.num_rows, k})
        .contiguous_from(1)
        .disjoint("rows", k);
  };
  params.out = rows_of<std::int32_t>(output("out", picks.out, DType::kInt32));
  params.out_positions = rows_of<std::int32_t>(output("out_positions", picks.out_positions, DType::kInt32));
  if (picks.out_scores.given()) {
    params.out_scores = rows_of<float>(output("out_scores", picks.out_scores, DType::kFloat32));
  }
  params.out_counts = rows_of<std::int32_t>(slots.sibling("out_counts", picks.out_counts)
                                                .dtype({DType::kInt32})
                                                .shape({params.num_rows})
                                                .disjoint("rows", 1));
}

// Returns whether the rank has a candidate in this row.
bool check_rank_values(const CandidateParams& params, int row, int rank) {
  const std::int64_t length = params.lengths_of(row)[rank];
  if (length < 0 || length > kMaxRowLength) {
    fail(kMergeCandidates, "row ", row, ": lengths[", rank, ", ", row, "] is ", length, ", expected 0 to ",
         kMaxRowLength);
  }
  const std::int32_t* positions = params.positions.row(row, rank);
  for (int i = 0; i < params.k; ++i) {
    const bool rises = i == 0 ? positions[i] >= 0 : positions[i - 1] >= 0 && positions[i] > positions[i - 1];
    if (positions[i] != -1 && (!rises || positions[i] >= length)) {
      fail(kMergeCandidates, "row ", row, ": positions[", rank, ", ", row, ", ", i, "] is ", positions[i],
           ", expected positions that rise and stay below the length of ", length, ", then -1");
    }
  }
  return positions[0] >= 0;
}

// Throws unless the ranks' lengths are what dealing out their sum gives.
void check_dealt_lengths(const CandidateParams& params, int row) {
  const IndexArray lengths = params.lengths_of(row);
  std::int64_t total = 0;
  for (int rank = 0; rank < params.num_ranks; ++rank) total += lengths[rank];
  const std::int64_t run = params.interleave;
  const std::int64_t turn = run * params.num_ranks;
  for (int rank = 0; rank < params.num_ranks; ++rank) {
    const std::int64_t dealt = total / turn * run + std::clamp<std::int64_t>(total % turn - rank * run, 0, run);
    if (lengths[rank] != dealt) {
      fail(kMergeCandidates, "row ", row, ": lengths[", rank, ", ", row, "] is ", lengths[rank], ", expected ", dealt,
           ", which is that rank's share of ", total, " keys with an interleave of ", run);
    }
  }
}

}  // namespace

CandidateParams check_candidates(const RankCandidates& candidates, const MergedPicks& picks) {
  const char* const call = kMergeCandidates;
  const Argument positions =
      Argument(call, "positions", candidates.positions).dtype({DType::kInt32}).shape({"ranks", "rows", "k"});
  CandidateParams params;
  const int ranks = params.num_ranks =
      check_range(call, "the number of ranks in positions", positions.size(0), 1, kMaxRanks);
  const int rows = params.num_rows =
      check_range(call, "the number of rows in positions", positions.size(1), 0, kMaxRows);
  const int k = params.k = check_range(call, "the k of positions", positions.size(2), 1, kMaxK);
  params.rank = check_range(call, "rank", candidates.rank, 0, ranks - 1);
  params.is_interleaved = candidates.interleave.has_value() && ranks > 1;
  params.interleave = check_range(call, "interleave", candidates.interleave.value_or(1), 1, kMaxRowLength);

  params.positions = rows_of<const std::int32_t>(Argument(positions).contiguous_from(2));
  params.scores = rows_of<const float>(positions.sibling("scores", candidates.scores)
                                           .dtype({DType::kFloat32})
                                           .shape({ranks, rows, k}, &positions)
                                           .contiguous_from(2));
  const Argument lengths = positions.sibling("lengths", candidates.lengths).indices().shape({ranks, rows}, &positions);
  params.lengths = lengths.index_array();
  params.lengths_row_stride = lengths.stride(1);
  const Argument slots = positions.sibling("slots", candidates.slots)
                             .dtype({DType::kInt32})
                             .shape({rows, k}, &positions)
                             .contiguous_from(1);
  params.slots = rows_of<const std::int32_t>(slots);
  check_outputs(slots, picks, params);
  check_apart(call,
              {{"out", picks.out},
               {"out_counts", picks.out_counts},
               {"out_positions", picks.out_positions},
               {"out_scores", picks.out_scores}},
              {{"positions", candidates.positions},
               {"scores", candidates.scores},
               {"lengths", candidates.lengths},
               {"slots", candidates.slots}});
  return params;
}

void check_values(CandidateParams params, const RankCandidates& candidates, const Context& context) {
  HostMirror host(context);
  params.positions.data = static_cast<const std::int32_t*>(host.data(candidates.positions));
  params.lengths.data = host.data(candidates.lengths);
  for (int row = 0; row < params.num_rows; ++row) {
    bool has_candidates = false;  // the lengths of a padding row mean nothing
    for (int rank = 0; rank < params.num_ranks; ++rank) has_candidates |= check_rank_values(params, row, rank);
    if (has_candidates && params.is_interleaved) check_dealt_lengths(params, row);
  }
}

}  // namespace kvsieve
