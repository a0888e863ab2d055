#include "common/cache_checks.h"

#include <bit>

#include "kvsieve/cache.h"
#include "kvsieve/limits.h"

namespace kvsieve {
namespace {

bool is_page_size(std::int64_t keys) {
  return keys >= 1 && keys <= kMaxPageSize && std::has_single_bit(static_cast<unsigned>(keys));
}

std::int64_t page_size_of(const Argument& cache) {
  const int rank = cache.tensor().rank;
  if (rank == 2 && cache.size(1) % kFp8KeyBytes == 0) return cache.size(1) / kFp8KeyBytes;
  if ((rank == 3 || (rank == 4 && cache.size(2) == 1)) && cache.size(rank - 1) == kFp8KeyBytes) return cache.size(1);
  cache.fail_shape("[pages, page_size, 1, ", kFp8KeyBytes, "], [pages, page_size, ", kFp8KeyBytes,
                   "] or [pages, page_size * ", kFp8KeyBytes, "]");
}

}  // namespace

PagedCache check_cache(Argument cache) {
  cache.dtype({DType::kUInt8, DType::kInt8});
  const std::int64_t page_size = page_size_of(cache);
  if (!is_page_size(page_size)) {
    cache.fail_shape("a page size that is a power of two from 1 to ", kMaxPageSize, ", not ", page_size);
  }
  if (cache.size(0) > kMaxSlots / page_size) cache.fail_shape("at most ", kMaxSlots, " slots in all");

  const std::int64_t page_bytes = page_size * kFp8KeyBytes;
  cache.contiguous_from(1).disjoint("pages", page_bytes).aligned(alignof(float), 1);
  auto* data = static_cast<std::uint8_t*>(cache.tensor().data);
  return {.data = data,
          .page_stride_bytes = cache.stride(0, page_bytes),
          .num_pages = static_cast<int>(cache.size(0)),
          .page_shift = std::countr_zero(static_cast<unsigned>(page_size)),
          .scales = data != nullptr ? data + page_size * kHeadDim : nullptr,
          .scales_stride_bytes = cache.stride(0, page_bytes)};
}

std::array<std::int64_t, 4> cache_shape(std::int64_t num_pages, std::int64_t page_size) {
  if (!is_page_size(page_size)) {
    fail("new_cache", "page_size is ", page_size, ", expected a power of two from 1 to ", kMaxPageSize);
  }
  check_range("new_cache", "num_pages", num_pages, 0, kMaxSlots / static_cast<int>(page_size));
  return {num_pages, page_size, 1, kFp8KeyBytes};
}

}  // namespace kvsieve
