// The checked arguments of gather_mla_tokens, its work on a piece of a token, and the back ends that take them.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "formats/elements.h"
#include "formats/fp4.h"
#include "formats/packed_cache.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct GatherTokensParams {
  static constexpr int kPieceValues = 16;

  PackedCache cache;
  IndexArray slots;
  int num_tokens = 0;
  int token_pieces = 0;
  std::uint16_t* out = nullptr;  // on CUDA, every token is aligned to 16 bytes
  std::int64_t out_stride = 0;

  KVSIEVE_HOST_DEVICE void gather(int token, int piece) const {
    const RawIndex slot = slots.raw(token);
    const int first = piece * kPieceValues;
    store_as(out + token * out_stride + first, slot.below(cache.num_slots) ? unpack(slot.low, first) : Halves{});
  }

 private:
  using Halves = Words<std::uint32_t, kPieceValues / 2>;

  [[nodiscard]] KVSIEVE_HOST_DEVICE Halves unpack(int slot, int first) const {
    const bool is_v4 = cache.format == TokenFormat::kV4;
    const std::uint8_t* const values = cache.values_of(slot);
    if (const int num_codes = is_v4 ? V4Token::kFp8Values : kLatentDim; first >= num_codes) {
      const int byte = (is_v4 ? V4Token::kFp8Values : V32Token::kRopeOffset) + 2 * (first - num_codes);
      return load_as<Halves>(values + byte);
    }
    const auto codes = load_as<Words<std::uint32_t, kPieceValues / 4>>(values + first);
    const std::uint8_t* const scales = cache.rest_of(slot);
    const float scale = is_v4 ? ue8m0_to_float(scales[first / V4Token::kValuesPerScale])
                              : load_as<float>(scales + first / V32Token::kValuesPerScale * sizeof(float));
    Halves halves{};
    KVSIEVE_UNROLL
    for (int i = 0; i < kPieceValues; ++i) {
      const float value = e4m3_to_float(static_cast<std::uint8_t>(codes.at[i / 4] >> i % 4 * 8)) * scale;
      halves.at[i / 2] |= std::uint32_t{float_to_bfloat16(value)} << i % 2 * 16;
    }
    return halves;
  }
};

// There are tokens, and on CUDA the device is current.
namespace gpu {
void gather_mla_tokens(const GatherTokensParams& params, const Context& context);
}

}  // namespace kvsieve
