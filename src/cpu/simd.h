// The instruction sets that the CPU back end chooses between at run time.
#pragma once

#include <array>
#include <cstdint>

namespace kvsieve {

enum class SimdLevel : std::uint8_t { kScalar, kAvx2, kAvx512, kAvx512Bf16 };

inline constexpr std::array kSimdLevels{SimdLevel::kScalar, SimdLevel::kAvx2, SimdLevel::kAvx512,
                                        SimdLevel::kAvx512Bf16};

// The level's spelling in KVSIEVE_CPU.
const char* name(SimdLevel level);

// Whether this processor can run the level.
bool is_supported(SimdLevel level);

// The level that KVSIEVE_CPU names, or else the fastest one. Reads the variable on every call, and throws
// std::invalid_argument if it names no level that this processor supports.
SimdLevel simd_level();

}  // namespace kvsieve
