// DeepSeek-V4's index keys: 128 E2M1 values and a UE8M0 scale for each 32.
#pragma once

#include "formats/key_record.h"
#include "kvsieve/cache.h"

namespace kvsieve {

struct Fp4Key : KeyRecord<E2m1, Ue8m0Scale, 128, kFp4ValuesPerScale> {
  static constexpr const char* kName = "FP4";
  static constexpr CacheFormat kPublicName = CacheFormat::kFp4;
};

}  // namespace kvsieve
