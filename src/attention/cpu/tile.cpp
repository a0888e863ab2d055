#include "attention/cpu/tile.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "formats/fp8.h"

namespace kvsieve::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

void SoftmaxState::clear() {
  max.fill(-kInfinity);
  sum = {};
  values = {};
}

void SoftmaxState::join(const SoftmaxState& other) {
  Lanes own_weights;
  Lanes other_weights;
  for (int query = 0; query < kTileQueries; ++query) {
    const float joint_max = std::max(max[query], other.max[query]);
    const float base = joint_max == -kInfinity ? 0.0F : joint_max;
    own_weights[query] = std::exp2(max[query] - base);
    other_weights[query] = std::exp2(other.max[query] - base);
    max[query] = joint_max;
  }
  const auto join_lanes = [&](Lanes& own, Lanes added) {
    for (int query = 0; query < kTileQueries; ++query) {
      own[query] = own[query] * own_weights[query] + added[query] * other_weights[query];
    }
  };
  join_lanes(sum, other.sum);
  for (int dim = 0; dim < kMaxLatentValues; ++dim) join_lanes(values[dim], other.values[dim]);
}

void SoftmaxState::write(const QueryParams& params, const QueryTile& tile) const {
  for (int query = 0; query < tile.num_queries; ++query) {
    const int row = (tile.first_query + query) / params.num_heads;
    const int head = (tile.first_query + query) % params.num_heads;
    params.write_lse(row, head, max[query] + std::log2(sum[query]), max[query]);

    const float sink =
        params.sinks.data != nullptr ? *params.sinks.at(0, head) * std::numbers::log2e_v<float> : -kInfinity;
    const float inverse = sum[query] == 0.0F ? 0.0F : 1.0F / (sum[query] + std::exp2(sink - max[query]));
    std::array<float, kMaxLatentValues> buffer;
    // Joining an empty segment turns -0.0 into 0.0, so that is done to every result.
    for (int dim = 0; dim < kMaxLatentValues; ++dim) buffer[dim] = (values[dim][query] + 0.0F) * inverse;
    const auto result = std::span(buffer).first(params.out_dim());
    if (params.dtype == DType::kFloat16) {
      std::ranges::transform(result, params.out.at(row, head), [](float value) { return float_to_half(value); });
    } else {
      std::ranges::transform(result, params.out.at(row, head), [](float value) { return float_to_bfloat16(value); });
    }
  }
}

}  // namespace kvsieve::cpu
