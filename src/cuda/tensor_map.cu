#include "cuda/tensor_map.cuh"

#include <cudaTypedefs.h>

#include "cuda/runtime.h"

namespace kvsieve::hopper {

CUresult encode_tensor_map(CUtensorMap& map, const ByteTensor& tensor, std::array<cuuint32_t, 3> box,
                           CUtensorMapSwizzle swizzle) {
  static const auto encoder =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(gpu::driver_function("cuTensorMapEncodeTiled"));
  const cuuint32_t steps[] = {1, 1, 1};
  return encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(tensor.data), tensor.shape.data(),
                 tensor.strides.data(), box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace kvsieve::hopper
