// KVSIEVE_CHECK=1 for the preparation calls.
#pragma once

#include "prepare/row_checks.h"

namespace kvsieve {

// The checked arguments that say where a call stores its rows.
struct StoredRows {
  Argument rows;
  Placement placement;
  const KeyPaging& batch;
  int num_pages;
  int page_size;
  const Compressor* compressor = nullptr;
  int tokens_per_key = 1;
};

// Throws for the first index that a back end would skip, other than a position or a slot of -1. `stored` may be null.
void check_values(const char* call, const Tensor& positions, const RotationParams& rotation, const StoredRows* stored,
                  const Context& context);

}  // namespace kvsieve
