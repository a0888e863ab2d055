// Where a token's bytes are in one of attention's FP8 caches.
#pragma once

#include <cstdint>

#include "base/divisor.h"
#include "base/portability.h"
#include "formats/token_formats.h"

namespace kvsieve {

// A token has two parts: its values, and the rest, which starts with its scales. Strides are in bytes. Every part
// starts at an even address, and on CUDA at a multiple of 16 bytes, or of 8 for scales that lie apart.
struct PackedCache {
  TokenFormat format = kHalfTokens;
  std::uint8_t* values = nullptr;  // those of slot 0
  std::uint8_t* rest = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t values_stride = 0;  // within a page
  std::int64_t rest_stride = 0;
  Divisor page_size;
  int num_slots = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values_of(int slot) const {
    return values + page_size.quotient(slot) * page_stride + page_size.remainder(slot) * values_stride;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* rest_of(int slot) const {
    return rest + page_size.quotient(slot) * page_stride + page_size.remainder(slot) * rest_stride;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE CodePlace place(int slot) const { return {values_of(slot), rest_of(slot)}; }
};

}  // namespace kvsieve
