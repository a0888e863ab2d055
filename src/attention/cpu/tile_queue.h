// Shares a call's tiles among threads, a bounded number of them at a time.
#pragma once

#include <vector>

#include "attention/cpu/key_source.h"
#include "attention/cpu/tile.h"
#include "cpu/simd.h"
#include "kvsieve/context.h"

namespace kvsieve::cpu {

class TileQueue {
 public:
  // Borrows `params` and `source`.
  TileQueue(const QueryParams& params, const KeySource& source, const Context& context);

  void add(const QueryTile& tile);

  // Returns once the results of all added tiles are written.
  void flush();

 private:
  const QueryParams& params_;
  const KeySource& source_;
  SimdLevel level_;
  int num_threads_;
  std::vector<QueryTile> tiles_;
};

}  // namespace kvsieve::cpu
