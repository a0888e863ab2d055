// The checks of the indexer's preparation calls.
#pragma once

#include "kvsieve/prepare.h"
#include "prepare/params.h"
#include "prepare/row_checks.h"

namespace kvsieve {

// A call's arguments. It has queries, keys or both.
struct PrepareCall {
  const char* name;
  const Tensor& positions;
  const Rotation& rotation;
  const QueryInputs* queries = nullptr;
  const PreparedQueries* out = nullptr;  // given with `queries`
  const KeyInputs* keys = nullptr;
};

PrepareParams check_arguments(const PrepareCall& call);

ScaleWeightsParams check_scale_weights(const char* call, const Tensor& weights, double weight_scale,
                                       const Tensor& q_scales, const Tensor& out);

}  // namespace kvsieve
