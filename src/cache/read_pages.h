// The read floor's back ends: each reads the listed pages once and computes nothing. Ids outside the cache are skipped.
#pragma once

#include <cstdint>

#include "formats/paged_cache.h"
#include "kvsieve/context.h"

namespace kvsieve {

KVSIEVE_HOST_DEVICE int bytes_per_page(const PagedCache& cache) { return cache.page_size() * key_bytes(cache.format); }

namespace cpu {
void read_pages(const PagedCache& cache, const std::int32_t* page_ids, int count, const Context& context);
}  // namespace cpu

namespace gpu {
// Pages are aligned to 16 bytes and hold 4 to 256 keys.
void read_pages(const PagedCache& cache, const std::int32_t* page_ids, int count, const Context& context);
}  // namespace gpu

}  // namespace kvsieve
