#include "common/tensor_map.cuh"

#include <cudaTypedefs.h>

#include <stdexcept>

#include "common/cuda_device.h"

namespace kvsieve::hopper {
namespace {

// Looked up at run time, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  gpu::check(status, "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw std::runtime_error("the CUDA driver is too old: it has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUresult encode_tensor_map(CUtensorMap& map, const ByteTensor& tensor, std::array<cuuint32_t, 3> box,
                           CUtensorMapSwizzle swizzle) {
  static const auto encoder = find_encoder();
  const cuuint32_t steps[] = {1, 1, 1};
  return encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(tensor.data), tensor.shape.data(),
                 tensor.strides.data(), box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace kvsieve::hopper
