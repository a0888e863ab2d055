// The work on one query: a head of a row.
#pragma once

#include "prepare/norm.h"
#include "prepare/params.h"
#include "prepare/quantise.h"
#include "prepare/rotation.h"

namespace kvsieve {

KVSIEVE_HOST_DEVICE float scaled_weight(float weight, float weight_scale, float q_scale) {
  return product(product(weight, weight_scale), q_scale);
}

KVSIEVE_HOST_DEVICE void scale_weight(const ScaleWeightsParams& params, int index) {
  const int row = params.num_heads.quotient(index);
  const int head = index - row * params.num_heads;
  const RawFloat weight = params.weights.load(params.weights.at(row, head));
  const RawFloat q_scale = params.q_scales.load(params.q_scales.at(row, head));
  params.out[index] = scaled_weight(weight.value(), params.weight_scale, q_scale.value());
}

// `index` counts the heads of all rows.
template <DType kType, class Lanes>
KVSIEVE_HOST_DEVICE void prepare_query(const Lanes& lanes, const PrepareParams& params, PrepareOptions options,
                                       int index) {
  const PrepareQueryParams& queries = params.queries;
  const int row = queries.num_heads.quotient(index);
  const int head = index - row * queries.num_heads;
  const bool has_nibbles = queries.out_scales != nullptr;
  const NearIndices::Place position_at = params.rotation.positions[row];
  const auto* const values_at = RawVector<kType, Lanes>::first_of(lanes, queries.q.at(row, head));
  const char* const weight_at = queries.weights.at(row, head);
  const int bytes = options.unscaled.given() ? options.unscaled.bytes() : has_nibbles ? kVectorDim / 2 : kVectorDim;
  std::uint8_t* const codes = queries.out_q + std::int64_t{index} * bytes;
  Rotator<Lanes> rotator(lanes, params.rotation, options.lacks_rope);
  lanes.await(position_at.address, values_at, weight_at, codes, rotator.address());

  const RawIndex position = position_at.load();
  const RawVector<kType, Lanes> raw(values_at);
  const RawFloat weight = queries.weights.load(weight_at);
  const bool is_live = position.below(params.rotation.num_positions);
  rotator.load(is_live ? position.low : 0);
  if (lanes.index == 0 && head == 0)
    queries.out_seq_lens[row] = is_live ? (position.low + 1) >> queries.ratio_shift : 0;

  LaneVector<Lanes> vector = raw.widened();
  const NormParams norm{queries.norm.weight, nullptr, queries.norm.eps, queries.norm.unit_offset};
  Moments moments;
  if (options.normalises_queries) {
    const Normaliser<Lanes> normaliser(lanes, norm, options);
    moments = normaliser.template measure<kType>(vector, values_at);
    normaliser.apply(vector, moments);
    if (options.rounds) vector.round_to_bfloat16();
  }
  const float factor = rotator.rotate(vector);
  if (options.rounds) vector.round_to_bfloat16();
  float q_scale = 1.0F;
  if (options.unscaled.given()) {
    store_unscaled(lanes, vector, factor, options.unscaled, codes);
  } else if (has_nibbles) {
    const std::uint32_t scales = store_fp4(lanes, vector, factor, smallest_fp4_amax(options.rounds), codes);
    if (lanes.index == 0) queries.out_scales[index] = scales;
  } else {
    q_scale = store_fp8(lanes, vector, factor, queries.rounding, codes);
  }
  if (options.is_wide()) {
    LaneVector<Lanes> second = second_half<kType, Lanes>(values_at);
    if (options.normalises_queries) Normaliser<Lanes>(lanes, norm, options, kVectorDim).apply(second, moments);
    store_unscaled(lanes, second, 1.0F, options.unscaled, codes, 1);
  }
  if (lanes.index == 0)
    queries.out_weights[index] =
        scaled_weight(options.lacks_weights ? 1.0F : weight.value(), queries.weight_scale, q_scale);
}

}  // namespace kvsieve
