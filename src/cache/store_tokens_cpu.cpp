// store_mla_tokens on the CPU.
#include <algorithm>
#include <array>

#include "cache/backends.h"
#include "formats/quantise_cpu.h"

namespace kvsieve::cpu {
namespace {

template <class Format>
void store_token(const StoreTokensParams& params, std::int64_t token) {
  const RawIndex slot = params.slots.raw(static_cast<int>(token));
  if (!slot.below(params.cache.num_slots)) return;

  std::array<float, Format::kValues> values{};
  const auto load = [&](const TokenValues& source, int first, int count) {
    for (int i = 0; i < count; ++i) values[first + i] = load_value(source.data, params.dtype, source.index(token, i));
  };
  load(params.latent, 0, Format::kLatentValues);
  load(params.rope, Format::kLatentValues, Format::kRopeValues);

  const CodePlace place = params.cache.place(slot.low);
  store_codes<Format>(values.data(), params.rounding, place);
  std::fill(place.scales + Format::kUsedScaleBytes, place.scales + Format::kScaleBytes, 0);
  auto* const plain = reinterpret_cast<std::uint16_t*>(place.codes + Format::kPlainByte);
  std::transform(values.begin() + Format::kCodes, values.end(), plain, float_to_bfloat16);
}

}  // namespace

void store_mla_tokens(const StoreTokensParams& params, const Context& context) {
  TokenFormats::with(params.cache.format, [&]<PackedToken Format>(Format) {
    store_in_parallel(params.num_tokens, context, [&](std::int64_t token) { store_token<Format>(params, token); });
  });
}

}  // namespace kvsieve::cpu
