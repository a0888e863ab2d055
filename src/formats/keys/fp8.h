// DeepSeek-V3.2's index keys: 128 E4M3 values and a float32 scale.
#pragma once

#include "formats/key_record.h"
#include "kvsieve/cache.h"

namespace kvsieve {

struct Fp8Key : KeyRecord<E4m3, Float32Scale, 128> {
  static constexpr const char* kName = "FP8";
  static constexpr CacheFormat kPublicName = CacheFormat::kFp8;
};

}  // namespace kvsieve
