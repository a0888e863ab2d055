// Attention's packed FP8 caches: uint8, int8 or float8_e4m3fn, shaped [pages, page_size, 1, n] or [pages, page_size,
// n]. A token's size in bytes, n, tells the format:
//
//   656  DeepSeek-V3.2: 512 E4M3 values, a float32 scale for each 128 of them, and 64 bfloat16 rope values
//   584  DeepSeek-V4: 448 E4M3 values and 64 bfloat16 ones. After all of a page's values, each token has a UE8M0 scale
//        for each 64 of its E4M3 values, and a byte of padding.
#pragma once

#include <cstdint>

#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

enum class MlaCacheFormat : std::uint8_t { kV32, kV4 };

// A new cache's view, for the caller to give a device and `shape[0] * strides[0]` bytes of memory. V4's pages are
// padded to a multiple of 576 bytes. Throws unless the calls accept a cache of this size.
Tensor mla_cache_view(std::int64_t num_pages, std::int64_t page_size, MlaCacheFormat format = MlaCacheFormat::kV32);

// Quantises tokens into `slots`, int32 or int64 [n]. Slots outside the cache, such as -1, are skipped. `ckv` is
// float32, float16 or bfloat16 [n, 512]; `kpe` is [n, 64] in the same dtype, and left out for V4. A group's scale is
// max(amax, 1e-4) / 448, which V4 always rounds up to a power of two.
void store_mla_tokens(const Tensor& cache, const Tensor& ckv, const Tensor& kpe, const Tensor& slots,
                      ScaleRounding rounding = ScaleRounding::kNone, const Context& context = {});

// Unpacks the tokens in `slots`, int32 or int64 [n], to bfloat16 [n, 576], or for V4 [n, 512]. A slot outside the
// cache, such as -1, gives zeros.
void gather_mla_tokens(const Tensor& cache, const Tensor& slots, const Tensor& out, const Context& context = {});

}  // namespace kvsieve
