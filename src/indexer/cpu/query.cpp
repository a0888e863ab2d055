#include "indexer/cpu/query.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "formats/fp4.h"
#include "formats/fp8.h"

namespace kvsieve::cpu {
namespace {

constexpr int kScaleBlockBytes = kFp4ValuesPerScale / 2;
constexpr auto kLowValues = byte_values([](std::uint8_t byte) { return e2m1_to_float(byte); });
constexpr auto kHighValues = byte_values([](std::uint8_t byte) { return e2m1_to_float(byte >> 4); });

std::span<const std::uint8_t> bytes_of(const void* block_scales) {
  return {static_cast<const std::uint8_t*>(block_scales), kScaleBytes};
}

// Exact: the sum is a small multiple of 1/4.
float scale_block_dot(const std::uint8_t* a, const std::uint8_t* b, int scale_block) {
  float sum = 0;
  for (int i = scale_block * kScaleBlockBytes; i < (scale_block + 1) * kScaleBlockBytes; ++i) {
    sum += kLowValues[a[i]] * kLowValues[b[i]] + kHighValues[a[i]] * kHighValues[b[i]];
  }
  return sum;
}

}  // namespace

float Query::weight(int head) const {
  if (params_.weights == nullptr) return 1.0F;
  const std::int64_t index = row_ * params_.weights_row_stride + head * params_.weights_head_stride;
  if (params_.weights_dtype == DType::kFloat32) return static_cast<const float*>(params_.weights)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(params_.weights)[index];
  return params_.weights_dtype == DType::kFloat16 ? half_to_float(bits) : bfloat16_to_float(bits);
}

bool Query::is_extreme() const {
  if (!has_block_scales(params_.cache.format)) return false;
  for (int head = 0; head < params_.num_heads; ++head) {
    if (has_extreme_scales(block_scales(head))) return true;
  }
  return false;
}

float Query::score_in_float64(const std::uint8_t* key, const void* key_scales) const {
  double score = 0;
  for (int head = 0; head < params_.num_heads; ++head) {
    double dot = 0;
    for (int scale_block = 0; scale_block < kScaleBytes; ++scale_block) {
      const double head_scale = ue8m0_to_float(bytes_of(block_scales(head))[scale_block]);
      dot += head_scale * ue8m0_to_float(bytes_of(key_scales)[scale_block]) *
             scale_block_dot(values(head), key, scale_block);
    }
    score += weight(head) * (dot < 0 ? 0 : dot);  // NaN stays
  }
  return static_cast<float>(score);
}

bool has_extreme_scales(const void* block_scales) {
  constexpr int kOne = 127;
  constexpr int kMaxExponent = 48;  // dot products then lie between 2^-98 and 2^109
  return std::ranges::any_of(bytes_of(block_scales), [](int byte) { return std::abs(byte - kOne) > kMaxExponent; });
}

}  // namespace kvsieve::cpu
