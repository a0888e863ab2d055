// Attention's packed caches: uint8, int8 or float8_e4m3fn, shaped [pages, page_size, 1, n] or [pages, page_size, n],
// where n is a token's size in bytes:
//
//   656  DeepSeek-V3.2: 512 E4M3 values, a float32 scale for each 128 of them, and 64 bfloat16 rope values
//   584  DeepSeek-V4: 448 E4M3 values and 64 bfloat16 ones. After all of a page's values, each token has a UE8M0 scale
//        for each 64 of its E4M3 values, and a byte of padding.
//   528  DeepSeek-V4.1: 512 E4M3 values, and a UE8M0 scale for each 32
//   288  DeepSeek-V4.1 in FP4: 512 E2M1 values, and an E4M3 scale for each 16
//
// V4.1's scales come after all of a page's values, or in the formats called new, after each token's own. So its sizes
// do not tell the format, and a call must be given that.
#pragma once

#include <cstdint>
#include <optional>

#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

enum class MlaCacheFormat : std::uint8_t { kV32, kV4, kV41, kV41Fp4, kV41New, kV41Fp4New };

// A new cache's view, for the caller to give a device and `shape[0] * strides[0]` bytes of memory. Pages whose
// scales come last are padded, as the engines' are. Throws unless the calls accept a cache of this size.
Tensor mla_cache_view(std::int64_t num_pages, std::int64_t page_size, MlaCacheFormat format = MlaCacheFormat::kV32);

// Quantises tokens into `slots`, int32 or int64 [n]. Slots outside the cache, such as -1, are skipped. `ckv` is
// float32, float16 or bfloat16 [n, 512]; `kpe` is [n, 64] in the same dtype, and only V3.2 has it. Only V3.2's
// scales follow `rounding`; docs/reference/attention.md has each format's.
void store_mla_tokens(const Tensor& cache, const Tensor& ckv, const Tensor& kpe, const Tensor& slots,
                      ScaleRounding rounding = ScaleRounding::kNone, const Context& context = {},
                      std::optional<MlaCacheFormat> format = {});

// Unpacks the tokens in `slots`, int32 or int64 [n], to bfloat16 [n, 512], or for V3.2 [n, 576]. A slot outside the
// cache, such as -1, gives zeros.
void gather_mla_tokens(const Tensor& cache, const Tensor& slots, const Tensor& out, const Context& context = {},
                       std::optional<MlaCacheFormat> format = {});

}  // namespace kvsieve
