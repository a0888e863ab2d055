// The paged FP8 key cache: uint8 or int8, shaped [pages, page_size, 1, 132], [pages, page_size, 132] or
// [pages, page_size * 132]. A page holds its keys' 128 E4M3 values each, then their float32 scales.
#pragma once

#include <array>
#include <cstdint>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// The shape to allocate for a new cache. Throws unless the calls accept a cache of this size.
std::array<std::int64_t, 4> cache_shape(std::int64_t num_pages, std::int64_t page_size);

enum class ScaleRounding : std::uint8_t { kNone, kUpToPowerOfTwo };

// Quantises `keys`, float32, float16 or bfloat16 [n, 128], into `slots`, int32 or int64 [n], with the scale
// max(amax, 1e-4) / 448. Slots outside the cache, such as -1, are skipped.
void store_keys(const Tensor& cache, const Tensor& keys, const Tensor& slots,
                ScaleRounding rounding = ScaleRounding::kNone, const Context& context = {});

// Reads the pages `page_ids`, int32 [n], and computes nothing: the floor under any call that scores them.
void read_pages(const Tensor& cache, const Tensor& page_ids, const Context& context = {});

}  // namespace kvsieve
