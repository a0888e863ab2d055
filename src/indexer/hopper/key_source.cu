// Describes a cache to the copy engine.
#include "indexer/hopper/key_source.cuh"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/tensor_map.cuh"
#include "select/sizes.h"

namespace kvsieve::hopper {
namespace {

// A box must fill whole swizzle periods of eight keys, from addresses aligned to 16 bytes.
KeySource::Route choose_route(const IndexerParams& params) {
  const PagedCache& cache = params.cache;
  if (cache.preshuffled) return KeySource::Route::kWords;
  const bool is_aligned = cache.num_pages > 0 && reinterpret_cast<std::uintptr_t>(cache.data) % 16 == 0 &&
                          cache.page_stride_bytes % 16 == 0 &&
                          cache.page_stride_bytes >= cache.page_size() * value_bytes(cache.format);
  if (is_aligned && params.is_flat()) return KeySource::Route::kFlat;
  return is_aligned && cache.granule_size() >= 8 ? KeySource::Route::kPages : KeySource::Route::kWords;
}

}  // namespace

KeySource make_key_source(const IndexerParams& params) {
  const PagedCache& cache = params.cache;
  KeySource source{.values{}, .box_shift = 0, .route = choose_route(params)};
  if (source.route == KeySource::Route::kWords) return source;

  const bool is_flat = params.is_flat();
  const auto box_keys =
      static_cast<cuuint32_t>(is_flat ? gpu::kTileKeys : std::min(cache.granule_size(), gpu::kTileKeys));
  source.box_shift = std::countr_zero(box_keys);
  const auto row_bytes = static_cast<cuuint32_t>(value_bytes(cache.format));
  const ByteTensor keys{
      cache.data,
      {row_bytes, static_cast<cuuint64_t>(cache.page_size()), static_cast<cuuint64_t>(cache.num_pages)},
      {row_bytes, static_cast<cuuint64_t>(cache.page_stride_bytes)}};
  const auto swizzle = code_bits(cache.format) == 4 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;
  const CUresult status =
      encode_tensor_map(source.values, keys, {row_bytes, is_flat ? 1 : box_keys, is_flat ? box_keys : 1}, swizzle);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed: error " + std::to_string(status));
  }
  return source;
}

}  // namespace kvsieve::hopper
