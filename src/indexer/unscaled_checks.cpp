#include "indexer/unscaled_checks.h"

#include <bit>
#include <cstdint>

#include "kvsieve/limits.h"

namespace kvsieve {
namespace {

bool has_key_dim(const Tensor& keys) {
  return keys.rank > 0 && (keys.shape[keys.rank - 1] == 128 || keys.shape[keys.rank - 1] == 256);
}

// `noun` names what the first dimension counts.
void check_pages_of(Argument& keys, std::int64_t page_size, const char* noun, IndexerParams& params) {
  const Tensor& tensor = keys.tensor();
  const std::int64_t dim = keys.size(tensor.rank - 1);
  if (keys.size(0) > kMaxSlots / page_size) keys.fail_shape("at most ", kMaxSlots, " keys in all");
  keys.contiguous_from(1).disjoint(noun, page_size * dim);
  if (keys.on_cuda()) keys.aligned(kChunkBytes, 1);
  params.unscaled = {static_cast<std::int16_t>(dim), tensor.dtype == DType::kBFloat16};
  params.cache = {.data = static_cast<std::uint8_t*>(tensor.data),
                  .page_stride_bytes = keys.stride(0, page_size * dim) * keys.element_bytes(),
                  .num_pages = static_cast<int>(keys.size(0)),
                  .page_shift = std::countr_zero(static_cast<unsigned>(page_size))};
}

}  // namespace

bool is_unscaled_cache(const Tensor& cache) {
  if (cache.dtype == DType::kFloat8E4M3) return cache.rank > 2 && has_key_dim(cache);
  return cache.dtype != DType::kUInt8 && cache.dtype != DType::kInt8;
}

void check_unscaled_cache(Argument cache, CacheLayout layout, IndexerParams& params) {
  cache.dtype(
      {DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16});  // the error names those of any cache
  const int rank = cache.tensor().rank;
  if ((rank != 3 && (rank != 4 || cache.size(2) != 1)) || !has_key_dim(cache.tensor())) {
    cache.fail_shape(
        "[pages, page_size, n] or [pages, page_size, 1, n], where n is 128 or 256 for keys without scales");
  }
  const std::int64_t page_size = cache.size(1);
  if (page_size > kMaxPageSize || !std::has_single_bit(static_cast<unsigned>(page_size))) {
    cache.fail_shape("a page size that is a power of two from 1 to ", kMaxPageSize, ", not ", page_size);
  }
  if (layout != CacheLayout::kPlain)
    fail(cache.call(), "layout is preshuffled, expected plain for keys without scales");
  check_pages_of(cache, page_size, "pages", params);
}

void check_unscaled_flat_keys(Argument keys, IndexerParams& params) {
  keys.dtype({DType::kFloat8E4M3, DType::kBFloat16});
  if (keys.tensor().rank != 2 || !has_key_dim(keys.tensor())) keys.fail_shape("[n, 128] or [n, 256] without scales");
  check_pages_of(keys, 1, "keys", params);
}

}  // namespace kvsieve
