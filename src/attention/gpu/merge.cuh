// Joins the pieces of split rows.
#pragma once

#include "attention/gpu/scratch.cuh"
#include "attention/params.h"
#include "common/cuda_device.h"

namespace kvsieve::gpu {

void merge_partials(const DeviceFacts& device, const QueryParams& params, const AttentionScratch& scratch,
                    void* stream);

}  // namespace kvsieve::gpu
