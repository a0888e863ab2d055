// The checks of the preparation calls.
#pragma once

#include "indexer/paging_checks.h"
#include "kvsieve/prepare.h"
#include "prepare/fused/params.h"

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

inline Paging paging_of(const KeyInputs& inputs) {
  return {"q_indptr", inputs.q_indptr, inputs.block_table, inputs.table_rows};
}

// The keys' batch, as index_topk would read it.
IndexerParams check_key_paging(const Argument& keys, const KeyInputs& inputs, const PagedCache& cache);

// For KVSIEVE_CHECK=1: throws for the first index that a back end would skip, other than a position of -1.
void check_values(const PrepareCall& call, const PrepareParams& params, const Context& context);

ScaleWeightsParams check_scale_weights(const char* call, const Tensor& weights, double weight_scale,
                                       const Tensor& q_scales, const Tensor& out);

}  // namespace kvsieve
