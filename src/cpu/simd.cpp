#include "cpu/simd.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace kvsieve {
namespace {

// The highest level that this processor can run. Each level needs all of those below it.
SimdLevel highest_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return SimdLevel::kScalar;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return SimdLevel::kAvx2;
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) return SimdLevel::kAvx512;
  return SimdLevel::kAvx512Bf16;
#else
  return SimdLevel::kScalar;
#endif
}

SimdLevel fastest_level() {
  const SimdLevel highest = highest_level();
#ifdef __x86_64__
  // AMD's cores run a bfloat16 dot product at the rate of one multiply-add. On Intel's it is no faster than two.
  if (highest == SimdLevel::kAvx512Bf16 && !__builtin_cpu_is("amd")) return SimdLevel::kAvx512;
#endif
  return highest;
}

}  // namespace

const char* name(SimdLevel level) {
  switch (level) {
    case SimdLevel::kAvx512Bf16:
      return "avx512bf16";
    case SimdLevel::kAvx512:
      return "avx512";
    case SimdLevel::kAvx2:
      return "avx2";
    case SimdLevel::kScalar:
      break;
  }
  return "scalar";
}

bool is_supported(SimdLevel level) { return level <= highest_level(); }

SimdLevel simd_level() {
  const char* forced = std::getenv("KVSIEVE_CPU");
  if (forced == nullptr || *forced == '\0') return fastest_level();

  std::string accepted;
  for (const SimdLevel level : kSimdLevels) {
    if (!is_supported(level)) continue;
    if (std::string_view(forced) == name(level)) return level;
    accepted += accepted.empty() ? "" : ", ";
    accepted += name(level);
  }
  throw std::invalid_argument("KVSIEVE_CPU is '" + std::string(forced) +
                              "', expected a level that this processor supports: " + accepted);
}

}  // namespace kvsieve
