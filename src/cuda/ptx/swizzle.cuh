// Rows of 128 bytes in shared memory, whose 16-byte chunks are permuted as the tensor copy does it. The same chunk of
// eight rows then lies in different banks.
#pragma once

namespace kvsieve::gpu {

__device__ __forceinline__ int swizzled_offset(int row, int byte) { return row * 128 + (byte ^ ((row & 7) << 4)); }

}  // namespace kvsieve::gpu
