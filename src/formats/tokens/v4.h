// DeepSeek-V4's tokens of 584 bytes: 448 E4M3 values and 64 bfloat16 ones. After all of a page's values, each token has
// a UE8M0 scale for each 64 of its E4M3 values, and a byte of padding.
#pragma once

#include "formats/token_record.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {

inline constexpr TokenSizes kV4Sizes{
    .codes = 448, .values_per_scale = 64, .scale_bytes = 8, .rest_is_apart = true, .page_multiple = 576};

struct V4Token : TokenRecord<E4m3, Ue8m0Scale, kV4Sizes> {
  static constexpr const char* kName = "V4";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV4;
};

}  // namespace kvsieve
