// The checks that the calls of attention share: on queries, keys and results.
#pragma once

#include <cstdint>

#include "attention/params.h"
#include "attention/sparse_params.h"
#include "base/checks.h"
#include "formats/token_checks.h"
#include "kvsieve/attention.h"

namespace kvsieve {

template <class T>
Vectors<T> vectors_of(const Argument& argument, int inner_dim = 1) {
  return {static_cast<T*>(argument.tensor().data), argument.stride(0), argument.stride(inner_dim)};
}

// The last dimension holds the vectors' values.
void check_layout(Argument& vectors, int cuda_alignment);

void check_query_count(const Argument& source, std::int64_t rows, std::int64_t heads);

// Sets the sizes, the dtype, the queries, and the format that `ckv` tells; check_cache refuses a cache that tells none.
// `q_pe` is left out if keys have only their latent values.
void check_queries(Argument& q_nope, const Tensor& q_pe, const Tensor& ckv, const ToldFormat& told,
                   QueryParams& params);

// A cache is in the dtype of the queries, or packed.
Argument check_cache_dtype(const Argument& q_nope, const char* name, const Tensor& ckv);

// `ckv` comes from check_cache_dtype.
TokenCache check_cache(TokenFormat format, const Argument& q_nope, const Tensor& q_pe, const Argument& ckv,
                       const ToldFormat& told, const char* kpe_name, const Tensor& kpe);

// These return QueryParams::scale_log2 and QueryParams::lse_unit.
float check_scale(const char* call, double sm_scale);
float lse_unit(bool natural_lse);

// An output of vectors in the dtype of `source`, and one of a float32 for each query.
Argument check_out(const Argument& source, const Tensor& tensor, int rows, int heads, int dim, int cuda_alignment);
Vectors<float> check_statistic(const Argument& source, const char* name, const Tensor& tensor, int rows, int heads);

// Sets `out` and `lse`, after check_queries.
void check_results(const Argument& q_nope, const AttentionOutputs& outputs, QueryParams& params);

}  // namespace kvsieve
