// Turns the arguments of sparse_mla_attention into its params, or throws.
#pragma once

#include "attention/sparse_params.h"
#include "kvsieve/attention.h"

namespace kvsieve {

SparseParams check_sparse_attention(const char* call, const SparseAttentionInputs& inputs,
                                    const SparseAttentionOutputs& outputs);

// For KVSIEVE_CHECK=1: throws for the first count that a back end would clamp, or slot but -1 that it would skip.
void check_values(const char* call, const SparseAttentionInputs& inputs, const SparseParams& params,
                  const Context& context);

}  // namespace kvsieve
