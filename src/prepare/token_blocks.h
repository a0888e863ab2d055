// Quantises 128 values of a token whose scale blocks hold 16 or 32, to the bytes that store_mla_tokens gives.
#pragma once

#include <cstdint>

#include "formats/token_record.h"
#include "prepare/lane_vector.h"

namespace kvsieve {

// `first` is where the vector starts in the token. All the lanes call it.
template <WidenedToken Format, class Lanes>
KVSIEVE_HOST_DEVICE void store_token_blocks(const Lanes& lanes, const LaneVector<Lanes>& vector, unsigned first,
                                            const CodePlace& place) {
  constexpr int kRun = kRunOf<Lanes>;
  constexpr int kOwn = lesser(kRun, Format::kValuesPerScale);  // of a scale block
  constexpr int kSharers = Format::kValuesPerScale / kOwn;
  KVSIEVE_UNROLL
  for (int own = 0; own < kScaleBlocks * kRun; own += kOwn) {
    const float* const values = &vector.at[own / kRun][own % kRun];
    const unsigned start = first + own / kRun * kFp4ValuesPerScale + kRun * lanes.index + own % kRun;
    std::uint32_t amax = 0;
    KVSIEVE_UNROLL
    for (int i = 0; i < kOwn; ++i) amax = greater(amax, magnitude_bits(values[i]));
    if constexpr (kSharers == Lanes::kCount) {
      amax = lanes.largest(amax);
    } else {
      KVSIEVE_UNROLL
      for (int distance = 1; distance < kSharers; distance *= 2) amax = greater(amax, lanes.exchange(amax, distance));
    }

    const typename Format::BlockQuantiser quantiser(amax, ScaleRounding::kNone);
    KVSIEVE_UNROLL
    for (int i = 0; i < kOwn; i += 8 / Format::Code::kBits) {
      std::uint32_t byte = quantiser.code(values[i]);
      if constexpr (Format::Code::kBits == 4 && kOwn == 1) byte |= lanes.exchange(byte, 1) << 4;
      if constexpr (Format::Code::kBits == 4 && kOwn > 1) byte |= quantiser.code(values[i + 1]) << 4;
      if ((start + i) * Format::Code::kBits % 8 == 0)
        *Format::code_address(start + i, place) = static_cast<std::uint8_t>(byte);
    }
    if (start % Format::kValuesPerScale == 0) Format::store_scale(quantiser, start, place);
  }
}

}  // namespace kvsieve
