// The back ends of topk. Arguments are checked, there is at least one row, and on CUDA the device is current.
#pragma once

#include <cstddef>

#include "kvsieve/context.h"
#include "topk/params.h"

namespace kvsieve {

namespace cpu {
void topk(const SelectionParams& params, const Context& context);
}  // namespace cpu

// `hopper` and `portable` run the same kernels.
namespace gpu {
void topk(const SelectionParams& params, const Context& context);

// 0 unless there are so few rows, and so wide, that they may be split. A workspace for index_topk with this k is
// enough.
std::size_t topk_workspace_bytes(int num_rows, int width, int k, int num_sms);

}  // namespace gpu

}  // namespace kvsieve
