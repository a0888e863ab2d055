// Attention of one tile of queries, at one SIMD level.
#pragma once

#include <memory>

#include "attention/cpu/tile.h"
#include "common/simd.h"

namespace kvsieve::cpu {

class Attender {
 public:
  virtual ~Attender() = default;

  // Sets `state` to that of one segment of the tile's keys.
  virtual void attend(int segment, SoftmaxState& state) = 0;
};

// The result borrows `params`.
std::unique_ptr<Attender> make_attender(SimdLevel level, const AttentionParams& params, const QueryTile& tile);

std::unique_ptr<Attender> make_scalar_attender(const AttentionParams& params, const QueryTile& tile);
std::unique_ptr<Attender> make_avx2_attender(const AttentionParams& params, const QueryTile& tile);
std::unique_ptr<Attender> make_avx512_attender(const AttentionParams& params, const QueryTile& tile);

}  // namespace kvsieve::cpu
