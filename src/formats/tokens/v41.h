// DeepSeek-V4.1's tokens of 512 values, all of them quantised. One of 528 bytes has E4M3 codes and a UE8M0 scale for
// each
// 32. One of 288 has E2M1 codes and an E4M3 scale for each 16. The scales follow all of a page's codes, or in the
// formats called new, each token's own.
#pragma once

#include "formats/token_record.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {

// Only SGLang keeps the scales apart, and its are at least 1e-4.
struct RaisedUe8m0Scale : Ue8m0Scale {
  static constexpr float kLeast = 0x1p-13F;
};

inline constexpr TokenSizes kV41Sizes{
    .codes = 512, .values_per_scale = 32, .scale_bytes = 16, .rest_is_apart = true, .page_multiple = 512};
inline constexpr TokenSizes kV41Fp4Sizes{
    .codes = 512, .values_per_scale = 16, .scale_bytes = 32, .rest_is_apart = true, .page_multiple = 256};
inline constexpr TokenSizes kV41NewSizes{.codes = 512, .values_per_scale = 32, .scale_bytes = 16};
inline constexpr TokenSizes kV41Fp4NewSizes{.codes = 512, .values_per_scale = 16, .scale_bytes = 32};

struct V41Token : TokenRecord<E4m3, RaisedUe8m0Scale, kV41Sizes> {
  static constexpr const char* kName = "V4.1";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV41;
};

struct V41Fp4Token : TokenRecord<E2m1, E4m3Scale, kV41Fp4Sizes> {
  static constexpr const char* kName = "V4.1_FP4";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV41Fp4;
};

struct V41NewToken : TokenRecord<E4m3, Ue8m0Scale, kV41NewSizes> {
  static constexpr const char* kName = "V4.1_new";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV41New;
};

struct V41Fp4NewToken : TokenRecord<E2m1, E4m3Scale, kV41Fp4NewSizes> {
  static constexpr const char* kName = "V4.1_FP4_new";
  static constexpr MlaCacheFormat kPublicName = MlaCacheFormat::kV41Fp4New;
};

}  // namespace kvsieve
