// Scores stretches of one row on one thread, at any SIMD level.
#pragma once

#include <memory>
#include <span>

#include "cpu/simd.h"
#include "indexer/params.h"

namespace kvsieve::cpu {

// Stretches start at multiples of this, so that a position meets the same instructions however its row is cut up.
inline constexpr int kTileKeys = 12;

class RowScorer {
 public:
  virtual ~RowScorer() = default;

  // Writes the scores of the positions from `begin` on, which lie below the row's length; -inf for unseen keys.
  virtual void score(int begin, std::span<float> scores) = 0;
};

// For a row whose length is above 0 and a level that the processor supports.
std::unique_ptr<RowScorer> make_row_scorer(SimdLevel level, const IndexerParams& params, int row);

// One for each level, defined in the file of that name.
std::unique_ptr<RowScorer> make_scalar_scorer(const IndexerParams& params, int row);
std::unique_ptr<RowScorer> make_avx2_scorer(const IndexerParams& params, int row);
std::unique_ptr<RowScorer> make_avx512_scorer(const IndexerParams& params, int row);
std::unique_ptr<RowScorer> make_avx512_bf16_scorer(const IndexerParams& params, int row);

}  // namespace kvsieve::cpu
