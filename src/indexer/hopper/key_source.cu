// Describes a cache to the copy engine.
#include "indexer/hopper/key_source.cuh"

#include <cudaTypedefs.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/cuda_device.h"
#include "select/row_pieces.cuh"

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
KeySource::Route choose_route(const IndexerParams& params) {
  const PagedCache& cache = params.cache;
  if (cache.preshuffled) return KeySource::Route::kWords;
  const bool is_aligned = cache.num_pages > 0 && reinterpret_cast<std::uintptr_t>(cache.data) % 16 == 0 &&
                          cache.page_stride_bytes % 16 == 0 &&
                          cache.page_stride_bytes >= cache.page_size() * value_bytes(cache.format);
  if (is_aligned && params.is_flat()) return KeySource::Route::kFlat;
  return is_aligned && cache.page_size() >= 8 ? KeySource::Route::kPages : KeySource::Route::kWords;
}

}  // namespace

KeySource make_key_source(const IndexerParams& params) {
  const PagedCache& cache = params.cache;
  KeySource source{.values{}, .box_shift = 0, .route = choose_route(params)};
  if (source.route == KeySource::Route::kWords) return source;

  static const auto encoder = find_encoder();
  const bool is_flat = params.is_flat();
  const auto box_keys = static_cast<cuuint32_t>(is_flat ? gpu::kTileKeys : std::min(cache.page_size(), gpu::kTileKeys));
  source.box_shift = std::countr_zero(box_keys);
  const auto key_bytes = static_cast<cuuint32_t>(value_bytes(cache.format));
  const cuuint64_t shape[] = {key_bytes, static_cast<cuuint64_t>(cache.page_size()),
                              static_cast<cuuint64_t>(cache.num_pages)};
  const cuuint64_t strides[] = {key_bytes, static_cast<cuuint64_t>(cache.page_stride_bytes)};
  const cuuint32_t box[] = {key_bytes, is_flat ? 1 : box_keys, is_flat ? box_keys : 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto swizzle = cache.format == KeyFormat::kFp4 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;

  // No L2 promotion: every byte is asked for anyway, and pages do not end on its boundaries.
  const CUresult status = encoder(&source.values, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, cache.data, shape, strides, box,
                                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed: error " + std::to_string(status));
  }
  return source;
}

}  // namespace kvsieve::hopper
