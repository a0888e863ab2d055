// DeepSeek-V3.2's tokens of 656 bytes: 512 E4M3 values, a float32 scale for each 128, and 64 bfloat16 rope values.
#pragma once

#include "formats/token_record.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {

inline constexpr TokenSizes kV32Sizes{.rope_values = 64, .codes = 512, .values_per_scale = 128, .scale_bytes = 16};

struct V32Token : TokenRecord<E4m3, Float32Scale, kV32Sizes> {
  static constexpr const char* kName = "V3.2";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV32;
};

}  // namespace kvsieve
