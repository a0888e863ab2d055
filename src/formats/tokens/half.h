// DeepSeek's tokens of 512 + 64 values in float16 or bfloat16.
#pragma once

#include "formats/token_record.h"

namespace kvsieve {

struct HalfToken : HalfRecord<kLatentDim, kRopeDim> {};

}  // namespace kvsieve
