// The one reading of the arguments that hold attention's tokens.
#pragma once

#include <optional>

#include "base/checks.h"
#include "formats/packed_cache.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {

inline constexpr int kCudaVectorAlignment = 16;  // bytes

// A cache is [pages, page_size, width], and may have a dimension of one head before the last. Returns its slots.
int check_token_cache_shape(Argument& cache, Size pages, Size page_size, int width, const Argument* source = nullptr);

// Whether a cache of this dtype holds bytes, and no 16-bit values.
bool is_packed(DType dtype);

// What a call was told of a cache's format.
struct ToldFormat {
  std::optional<MlaCacheFormat> format;
  const char* keyword = "format";  // null if the call has none
};

// The format that is told, which must fit the cache, or else the one that its dtype and its width tell. Throws if they
// leave a choice.
std::optional<TokenFormat> token_format_of(const Argument& cache, const ToldFormat& told);

// Accepts what kvsieve/mla_cache.h lists.
PackedCache check_packed_cache(Argument& cache, const ToldFormat& told);

// Throws unless the rope values are given just if the packed format has some.
void check_rope_matches(const Argument& cache, TokenFormat format, const char* rope_name, const Tensor& rope);

}  // namespace kvsieve
