// The formats in which attention's caches hold a token.
#pragma once

#include "formats/format_list.h"
#include "formats/tokens/half.h"
#include "formats/tokens/v32.h"
#include "formats/tokens/v4.h"
#include "formats/tokens/v41.h"

namespace kvsieve {

using TokenFormats = FormatList<HalfToken, V32Token, V4Token, V41Token, V41Fp4Token, V41NewToken, V41Fp4NewToken>;
using TokenFormat = TokenFormats::Id;

// The calls that only copy tokens take every 16-bit cache for this, whatever its width.
inline constexpr TokenFormat kHalfTokens = TokenFormats::kId<HalfToken>;

// For code that learns the format at run time.
constexpr bool is_packed(TokenFormat format) {
  return TokenFormats::is(format, []<class Format>(Format) { return Format::kIsPacked; });
}

constexpr bool is_widened(TokenFormat format) {
  return TokenFormats::is(format, []<class Format>(Format) { return WidenedToken<Format>; });
}

constexpr int latent_values(TokenFormat format) {
  return TokenFormats::get(format, []<class Format>(Format) { return Format::kLatentValues; });
}

// Those of a query, which a token has too or else lacks.
constexpr int rope_values(TokenFormat format) {
  return TokenFormats::get(format, []<class Format>(Format) { return QueryOf<Format>::kRopeValues; });
}

}  // namespace kvsieve
