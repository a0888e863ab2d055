// Turns the arguments of merge_candidates into its back ends' parameters, or throws.
#pragma once

#include "distributed/params.h"
#include "kvsieve/context.h"
#include "kvsieve/distributed.h"

namespace kvsieve {

inline constexpr const char* kMergeCandidates = "merge_candidates";

CandidateParams check_candidates(const RankCandidates& candidates, const MergedPicks& picks);

// For KVSIEVE_CHECK=1.
void check_values(CandidateParams params, const RankCandidates& candidates, const Context& context);

}  // namespace kvsieve
