// The checks that the indexer's and attention's preparation share: of a batch's rows, their positions and their places.
#pragma once

#include <cstdint>

#include "base/checks.h"
#include "kvsieve/prepare.h"
#include "paging/checks.h"
#include "prepare/params.h"

namespace kvsieve {

// Where the rows are stored: by a table, or else by slots.
struct Placement {
  Paging paging;
  const Tensor& slots;
};

template <class Inputs>
Placement placement_of(const Inputs& inputs) {
  return {{"q_indptr", inputs.q_indptr, inputs.block_table, inputs.table_rows}, inputs.slots};
}

KeyPaging check_placement(const Argument& rows, const Placement& placement, int page_size);

// The rows of a call that has no table.
KeyPaging check_rows(const Argument& rows, const Tensor& q_indptr);

// The same table as index_topk would read it, if a page held one key.
IndexerParams check_page_table(const Argument& rows, const Paging& paging);

NearIndices check_positions(const Argument& rows, const Tensor& positions);

RotationParams check_rotation(const Argument& rows, const Tensor& positions, const char* table_name,
                              const Rotation& rotation);

// Of `tokens` that a compressor pools, and that have passed floats().
CompressorParams check_compressor(const Argument& tokens, const Compressor& compressor, PoolShape pooling,
                                  const KeyPaging& batch);

// Returns its log2.
int check_tokens_per_key(const char* call, std::int64_t tokens_per_key);

// Of contiguous float32.
const float* check_parameter(Argument parameter, std::initializer_list<Size> shape);

float check_finite(const char* call, const char* name, double value);
float check_eps(const char* call, double eps, const char* name = "norm.eps");

// Of floats [rows, heads, ...]. The count is rows times heads.
int count_heads(const Argument& values);
HeadValues head_values(const Argument& values);
HeadValues check_head_vectors(Argument& values);  // contiguous, and on CUDA aligned

int line_count(std::int64_t lines);
int step_bytes(const Argument& argument, int dim);

// Of an argument that has passed indices().
NearIndices near_indices(const Argument& indices, int dim = 0);

}  // namespace kvsieve
