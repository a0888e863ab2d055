// merge_states on the CPU.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "attention/backends.h"
#include "cpu/threads.h"
#include "formats/fp8.h"

namespace kvsieve::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::int64_t kValuesPerTask = 1 << 16;

constexpr float unchanged(float value) { return value; }

// `sums` is scratch memory of params.dim values.
template <class T, float (*kToFloat)(T), T (*kFromFloat)(float)>
void merge_query(const MergeParams& params, int row, int head, std::span<float> sums) {
  const auto lse_of = [&](int state) { return params.lse(row, head, state); };
  float max = -kInfinity;
  for (int state = 0; state < params.num_states; ++state) max = std::max(max, lse_of(state));

  float total = 0.0F;
  std::ranges::fill(sums, 0.0F);
  for (int state = 0; state < params.num_states; ++state) {
    if (lse_of(state) == -kInfinity) continue;
    const float weight = std::exp2((lse_of(state) - max) / params.lse_unit);
    const T* const values = static_cast<const T*>(params.values) + row * params.values_row_stride +
                            state * params.values_state_stride + head * params.values_head_stride;
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * kToFloat(values[i]);
    total += weight;
  }

  const float inverse = total == 0.0F ? 0.0F : 1.0F / total;
  T* const out = static_cast<T*>(params.out) + row * params.out_row_stride + head * params.out_head_stride;
  for (std::size_t i = 0; i < sums.size(); ++i) out[i] = kFromFloat(sums[i] * inverse);
  *params.out_lse.at(row, head) = max + std::log2(total) * params.lse_unit;
}

auto merger_of(DType dtype) {
  if (dtype == DType::kFloat16) return &merge_query<std::uint16_t, half_to_float, float_to_half>;
  if (dtype == DType::kBFloat16) return &merge_query<std::uint16_t, bfloat16_to_float, float_to_bfloat16>;
  return &merge_query<float, unchanged, unchanged>;
}

}  // namespace

void merge_states(const MergeParams& params, const Context& context) {
  const auto merge = merger_of(params.dtype);
  const int num_queries = params.num_rows * params.num_heads;
  const auto per_task = static_cast<int>(ceil_div(kValuesPerTask, std::int64_t{params.num_states + 1} * params.dim));
  parallel_for(ceil_div(num_queries, per_task), context.num_threads, [&](std::int64_t task) {
    std::vector<float> sums(params.dim);
    const int first = static_cast<int>(task) * per_task;
    for (int query = first; query < std::min(first + per_task, num_queries); ++query) {
      merge(params, query / params.num_heads, query % params.num_heads, sums);
    }
  });
}

}  // namespace kvsieve::cpu
