// Tokens in float16 or bfloat16. A call may leave the rope values out.
#pragma once

#include "formats/token_record.h"

namespace kvsieve {

struct HalfToken : TokenRecord<Absent, Absent, TokenSizes{.rope_values = 64, .rest_is_apart = true}> {};

}  // namespace kvsieve
