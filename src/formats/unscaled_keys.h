// Index keys without scales: pages of E4M3 or bfloat16 vectors. They are not among KeyFormats, so that no kernel for
// those pays for telling them apart.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "formats/paged_cache.h"

namespace kvsieve {

// Their PagedCache has no scales and the default format. Queries are like the keys. An infinity counts as NaN.
struct UnscaledKeys {
  std::int16_t dim = 0;  // 128 or 256; 0 for keys with scales
  bool is_bfloat16 = false;

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool given() const { return dim > 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int bytes() const { return is_bfloat16 ? 2 * dim : dim; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const std::uint8_t* values(const PagedCache& cache, int slot) const {
    const int byte = cache.offset_of(slot) * bytes();
    return cache.page(cache.page_of(slot)) + byte;
  }
};

}  // namespace kvsieve
