// merge_candidates: checks the arguments, then hands them to a back end.
#include "kvsieve/distributed.h"

#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "distributed/arguments.h"
#include "distributed/backends.h"

namespace kvsieve {

void check_merge_candidates(const RankCandidates& candidates, const MergedPicks& picks) {
  check_candidates(candidates, picks);
}

void merge_candidates(const RankCandidates& candidates, const MergedPicks& picks, const Context& context) {
  const CandidateParams params = check_candidates(candidates, picks);
  const Device device = candidates.positions.device;
  const Backend backend = choose_backend(kMergeCandidates, device);
  const CallScope scope(kMergeCandidates, device, context);
  if (params.num_rows == 0) return;
  if (should_check_values(kMergeCandidates, device, context)) check_values(params, candidates, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::merge_candidates(params, context);
  }
  cpu::merge_candidates(params, context);
}

}  // namespace kvsieve
