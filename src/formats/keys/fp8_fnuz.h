// FP8 index keys as AMD's cards write them. Their cache looks like one of Fp8Key, so only the queries' dtype tells.
#pragma once

#include "formats/key_record.h"

namespace kvsieve {

struct Fp8FnuzKey : KeyRecord<E4m3Fnuz, Float32Scale, 128> {
  static constexpr const char* kName = "FP8";
  static constexpr bool kIsStored = false;
};

}  // namespace kvsieve
