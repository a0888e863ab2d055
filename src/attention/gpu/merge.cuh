// Joins the pieces of split rows.
#pragma once

#include "attention/gpu/scratch.cuh"
#include "attention/params.h"
#include "cuda/runtime.h"

namespace kvsieve::gpu {

struct MergeLaunch : QueryParams {
  AttentionScratch scratch;
  Divisor pieces = 1;  // of every query, whose partials then fill the scratch memory in order; or 1 if they vary
};

void merge_partials(const DeviceFacts& device, const MergeLaunch& params, void* stream);

}  // namespace kvsieve::gpu
