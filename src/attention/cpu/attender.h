// Attention of one tile of queries, at one SIMD level.
#pragma once

#include <memory>

#include "attention/cpu/key_source.h"
#include "attention/cpu/tile.h"
#include "cpu/simd.h"

namespace kvsieve::cpu {

class Attender {
 public:
  virtual ~Attender() = default;

  // Sets `state` to that of one segment of the tile's keys.
  virtual void attend(int segment, SoftmaxState& state) = 0;
};

// The result borrows `params` and `source`.
std::unique_ptr<Attender> make_attender(SimdLevel level, const QueryParams& params, const KeySource& source,
                                        const QueryTile& tile);

std::unique_ptr<Attender> make_scalar_attender(const QueryParams& params, const KeySource& source,
                                               const QueryTile& tile);
std::unique_ptr<Attender> make_avx2_attender(const QueryParams& params, const KeySource& source, const QueryTile& tile);
std::unique_ptr<Attender> make_avx512_attender(const QueryParams& params, const KeySource& source,
                                               const QueryTile& tile);

}  // namespace kvsieve::cpu
