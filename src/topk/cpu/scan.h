// The loops that touch every score, for each SIMD level.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace kvsieve::cpu {

inline constexpr int kScoresPerMask = 64;

struct Scan {
  // Sets bit i of masks[m] if scores[64 * m + i] > threshold.
  void (*mark_above)(const float* scores, int num_masks, float threshold, std::uint64_t* masks);
  void (*widen_float16)(const std::uint16_t* bits, int count, float* scores);
  void (*widen_bfloat16)(const std::uint16_t* bits, int count, float* scores);
};

// The levels above AVX2 use its loops, which already keep up with memory.
Scan scan_for(SimdLevel level);

}  // namespace kvsieve::cpu
