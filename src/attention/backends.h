// The back ends of attention. Arguments are checked, there is at least one row, and on CUDA the device is current.
#pragma once

#include <cstddef>

#include "attention/params.h"
#include "attention/sparse_params.h"
#include "cuda/device.h"
#include "kvsieve/context.h"

namespace kvsieve {

namespace cpu {
void attend(const AttentionParams& params, const Context& context);
void attend(const SparseParams& params, const Context& context);
void merge_states(const MergeParams& params, const Context& context);
}  // namespace cpu

namespace gpu {
void attend(Backend backend, const AttentionParams& params, const Context& context);
void attend(Backend backend, const SparseParams& params, const Context& context);
void merge_states(const MergeParams& params, const Context& context);

// For either GPU back end and any batch.
std::size_t attention_workspace_bytes(int num_sms);
}  // namespace gpu

}  // namespace kvsieve
