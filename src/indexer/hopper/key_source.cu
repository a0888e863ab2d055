// Describes a cache to the copy engine.
#include <cudaTypedefs.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/cuda_device.h"
#include "indexer/hopper/key_pipeline.cuh"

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

// A box must fill whole swizzle periods of eight keys, from addresses aligned to 16 bytes.
bool suits_copy_engine(const PagedCache& cache) {
  return cache.num_pages > 0 && cache.page_size() >= 8 && reinterpret_cast<std::uintptr_t>(cache.data) % 16 == 0 &&
         cache.page_stride_bytes % 16 == 0 && cache.page_stride_bytes >= cache.page_size() * kFp8KeyBytes;
}

}  // namespace

KeySource make_key_source(const PagedCache& cache) {
  KeySource source{};
  if (!suits_copy_engine(cache)) return source;

  static const auto encoder = find_encoder();
  const auto box_keys = static_cast<cuuint32_t>(std::min(cache.page_size(), kTileKeys));
  source.box_shift = std::countr_zero(box_keys);
  const cuuint64_t shape[] = {kHeadDim, static_cast<cuuint64_t>(cache.page_size()),
                              static_cast<cuuint64_t>(cache.num_pages)};
  const cuuint64_t strides[] = {kHeadDim, static_cast<cuuint64_t>(cache.page_stride_bytes)};
  const cuuint32_t box[] = {kHeadDim, box_keys, 1};
  const cuuint32_t steps[] = {1, 1, 1};

  // No L2 promotion: every byte is asked for anyway, and pages do not end on its boundaries.
  const CUresult status = encoder(&source.values, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, cache.data, shape, strides, box,
                                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed: error " + std::to_string(status));
  }
  return source;
}

}  // namespace kvsieve::hopper
