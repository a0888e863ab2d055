// The steps that the CPU's store calls share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "common/fp8.h"
#include "common/threads.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"
#include "prepare/key_scale.h"

namespace kvsieve::cpu {

inline float load_value(const void* values, DType dtype, std::int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(values)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(values)[index];
  return dtype == DType::kFloat16 ? half_to_float(bits) : bfloat16_to_float(bits);
}

inline std::uint32_t amax_bits(std::span<const float> values) {
  std::uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

// Writes the E4M3 codes of values / scale.
inline void encode_e4m3(std::span<const float> values, float scale, std::uint8_t* codes) {
  constexpr std::uint8_t kNan = 0x7F;  // the one that a GPU writes, whatever the sign
  std::ranges::transform(values, codes, [scale](float value) {
    const float scaled = value / scale;
    return std::isnan(scaled) ? kNan : float_to_e4m3(scaled);
  });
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
