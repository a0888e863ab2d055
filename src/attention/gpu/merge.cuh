// Joins the pieces of split rows.
#pragma once

#include "attention/gpu/work_item.cuh"
#include "common/cuda_device.h"

namespace kvsieve::gpu {

void merge_partials(const DeviceFacts& device, const AttentionLaunch& params, void* stream);

}  // namespace kvsieve::gpu
