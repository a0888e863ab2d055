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

// The same table as index_topk would read it, if a page held one key.
IndexerParams check_page_table(const Argument& rows, const Paging& paging);

RotationParams check_rotation(const Argument& rows, const Tensor& positions, const char* table_name,
                              const Rotation& rotation);

float check_finite(const char* call, const char* name, double value);
float check_eps(const char* call, double eps);

// Of floats [rows, heads, ...]. The count is rows times heads.
int count_heads(const Argument& values);
HeadValues head_values(const Argument& values);

int line_count(std::int64_t lines);
int step_bytes(const Argument& argument, int dim);

// Of an argument that has passed indices().
NearIndices near_indices(const Argument& indices, int dim = 0);

}  // namespace kvsieve
