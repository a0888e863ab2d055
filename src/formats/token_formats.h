// The formats in which attention's caches hold a token.
#pragma once

#include "formats/format_list.h"
#include "formats/tokens/half.h"
#include "formats/tokens/v32.h"
#include "formats/tokens/v4.h"

namespace kvsieve {

using TokenFormats = FormatList<HalfToken, V32Token, V4Token>;
using TokenFormat = TokenFormats::Id;

// That of every cache whose dtype has 16 bits. All others are packed.
inline constexpr TokenFormat kHalfTokens = TokenFormats::kId<HalfToken>;

}  // namespace kvsieve
