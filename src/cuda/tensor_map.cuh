// Describes memory to the copy engine of sm_90 and later.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace kvsieve::hopper {

// Three dimensions, of which the first is in bytes.
struct ByteTensor {
  const void* data;
  std::array<cuuint64_t, 3> shape;
  std::array<cuuint64_t, 2> strides;  // of the last two, in bytes
};

// A copy brings one box. There is no L2 promotion: every byte is asked for anyway, and pages do not end on its
// boundaries.
CUresult encode_tensor_map(CUtensorMap& map, const ByteTensor& tensor, std::array<cuuint32_t, 3> box,
                           CUtensorMapSwizzle swizzle);

}  // namespace kvsieve::hopper
