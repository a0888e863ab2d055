// The checked arguments of gather_mla_tokens, its work on a piece of a token, and the back ends that take them.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "formats/elements.h"
#include "formats/packed_cache.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct GatherTokensParams {
  static constexpr int kPieceValues = 16;

  template <class Format>
  static constexpr int kPieces = Format::kValues / kPieceValues;

  PackedCache cache;
  IndexArray slots;
  int num_tokens = 0;
  std::uint16_t* out = nullptr;  // on CUDA, every token is aligned to 16 bytes
  std::int64_t out_stride = 0;

  template <class Format>
  KVSIEVE_HOST_DEVICE void gather(int token, int piece) const {
    const RawIndex slot = slots.raw(token);
    const int first = piece * kPieceValues;
    store_as(out + token * out_stride + first,
             slot.below(cache.num_slots) ? unpack<Format>(slot.low, first) : Halves{});
  }

 private:
  using Halves = Words<std::uint32_t, kPieceValues / 2>;

  template <class Format>
  [[nodiscard]] KVSIEVE_HOST_DEVICE Halves unpack(int slot, int first) const {
    constexpr int kBits = Format::Code::kBits;
    static_assert(Format::kValuesPerScale % kPieceValues == 0);
    const std::uint8_t* const values = cache.values_of(slot);
    if (first >= Format::kCodes) return load_as<Halves>(values + (Format::kPlainByte + 2 * (first - Format::kCodes)));
    const auto codes = load_as<Words<std::uint32_t, kPieceValues * kBits / 32>>(values + first / (8 / kBits));
    const float scale = Format::scale_of(cache.rest_of(slot), first);
    Halves halves{};
    KVSIEVE_UNROLL
    for (int i = 0; i < kPieceValues; ++i) {
      const float value = Format::Code::to_float(codes.at[i * kBits / 32] >> i * kBits % 32) * scale;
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
