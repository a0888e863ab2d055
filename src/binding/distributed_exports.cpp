// The functions that python/kvsieve/distributed/_merge.py calls. Each reads its arguments in the order of that file.
#include "binding/ffi.h"
#include "kvsieve/distributed.h"

namespace kvsieve::ffi {
namespace {

RankCandidates read_candidates(Arguments& arguments) {
  return {.positions = arguments.tensor(),
          .scores = arguments.tensor(),
          .lengths = arguments.tensor(),
          .slots = arguments.tensor(),
          .rank = arguments.integer(),
          .interleave = arguments.optional_integer()};
}

MergedPicks read_picks(Arguments& arguments) {
  return {.out = arguments.tensor(),
          .out_counts = arguments.tensor(),
          .out_positions = arguments.tensor(),
          .out_scores = arguments.tensor()};
}

TVMFFIAny merge_candidates(Arguments& arguments) {
  const RankCandidates candidates = read_candidates(arguments);
  const MergedPicks picks = read_picks(arguments);
  kvsieve::merge_candidates(candidates, picks, arguments.context(candidates.positions.device));
  return none();
}

TVMFFIAny check_merge_candidates(Arguments& arguments) {
  const RankCandidates candidates = read_candidates(arguments);
  kvsieve::check_merge_candidates(candidates, read_picks(arguments));
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(merge_candidates)
KVSIEVE_FFI_EXPORT(check_merge_candidates)
