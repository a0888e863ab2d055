// The back ends of merge_candidates. Arguments are checked, there is a row, and on CUDA the device is current.
#pragma once

#include "distributed/params.h"
#include "kvsieve/context.h"

namespace kvsieve {

namespace cpu {
void merge_candidates(const CandidateParams& params, const Context& context);
}  // namespace cpu

// `hopper` and `portable` run the same kernel.
namespace gpu {
void merge_candidates(const CandidateParams& params, const Context& context);
}  // namespace gpu

}  // namespace kvsieve
