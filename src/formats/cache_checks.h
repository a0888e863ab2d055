// The one reading of the arguments that hold keys.
#pragma once

#include <cstdint>

#include "base/checks.h"
#include "formats/paged_cache.h"
#include "formats/unscaled_keys.h"
#include "kvsieve/cache.h"

namespace kvsieve {

// Accepts the shapes that kvsieve/cache.h lists. The format is a StoredKey.
PagedCache check_cache(Argument cache, CacheLayout layout = CacheLayout::kPlain);

// A cache with scales or without.
struct AnyCache {
  PagedCache pages;
  UnscaledKeys unscaled;
};

// Also true of a dtype that no cache has.
bool is_unscaled_cache(const Tensor& cache);

AnyCache check_any_cache(Argument cache, CacheLayout layout);
AnyCache check_unscaled_flat_keys(Argument keys);

// The base-2 logarithm of a page size that is given as a number.
int check_page_shift(const char* call, std::int64_t page_size);

// Checks the dtype of queries or flat keys in a format.
Argument& check_value_dtype(Argument& values, KeyFormat format);

// Flat keys, as pages of one key.
PagedCache check_flat_keys(Argument keys, Argument scales, KeyFormat format);

}  // namespace kvsieve
