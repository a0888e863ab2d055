// The steps that the CPU's store calls share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "cpu/threads.h"
#include "formats/elements.h"
#include "formats/key_scale.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve::cpu {

inline float load_value(const void* values, DType dtype, std::int64_t index) {
  return RawFloat(values, dtype, index).value();
}

inline std::uint32_t amax_bits(std::span<const float> values) {
  std::uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

// Writes the E4M3 codes of values / scale.
inline void encode_e4m3(std::span<const float> values, float scale, std::uint8_t* codes) {
  std::ranges::transform(values, codes, [scale](float value) { return e4m3_code(value / scale); });
}

// Calls store(0) to store(count - 1) on the context's threads.
template <class Store>
void store_in_parallel(std::int64_t count, const Context& context, const Store& store) {
  constexpr std::int64_t kPerTask = 256;
  parallel_for(ceil_div(count, kPerTask), context.num_threads, [&](std::int64_t task) {
    for (std::int64_t i = task * kPerTask; i < std::min((task + 1) * kPerTask, count); ++i) store(i);
  });
}

}  // namespace kvsieve::cpu
