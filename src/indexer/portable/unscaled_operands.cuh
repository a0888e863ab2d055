// The two sides of an mma.sync product for keys without scales.
//
// Such keys may be too long for registers, and their queries for shared memory. So both come through L1 for each
// product, 16 neighbouring bytes to a lane. That suits the few heads of the models that have them.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "formats/unscaled_keys.h"
#include "indexer/gpu/weights.cuh"
#include "indexer/portable/unscaled_products.cuh"
#include "select/sizes.h"

namespace kvsieve::portable {

using gpu::Team;
using gpu::Warp;

// A warp's 32 keys. Each lane answers for own_key(), and four neighbours load theirs together.
class UnscaledOperand {
 public:
  __device__ static int own_key() { return Warp::lane() / 4 + Warp::lane() % 4 * 8; }

  // By a whole warp, with slot -1 for an unseen key.
  __device__ UnscaledOperand(const PagedCache& cache, UnscaledKeys format, int own_slot) : format_(format) {
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const int slot = __shfl_sync(Warp::kAll, own_slot, key, 4);
      keys_[key] = slot >= 0 ? format.values(cache, slot) : nullptr;
    }
  }

  // As KeyOperand::score.
  template <class Octet>
  __device__ float score(const PagedParams& params, const Octet* /*query*/, int row, int slot) const {
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < params.num_heads; first += 8) {
      const int head = first + Warp::lane() / 4;
      const float even_weight = gpu::load_weight(params, row, first + Warp::lane() % 4 * 2);
      const float odd_weight = gpu::load_weight(params, row, first + Warp::lane() % 4 * 2 + 1);
      float dots[2][4] = {};
      multiply(head < params.num_heads ? params.query(row, head) : nullptr, dots);
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        sums[key] = add_head<true>(sums[key], dots[key / 2][key % 2 * 2], even_weight);
        sums[key] = add_head<true>(sums[key], dots[key / 2][key % 2 * 2 + 1], odd_weight);
      }
    }

    // Four lanes hold parts of four keys; lane c ends with key c.
    const float sum = Warp::fold(Warp::fold(sums[0], sums[1], 1), Warp::fold(sums[2], sums[3], 1), 2);
    return slot >= 0 ? sum : -INFINITY;
  }

 private:
  // `head` is head lane / 4 of an octet, or null for zeros. The lane gets the dot products of its four keys
  // with head 2 * (lane % 4) and the next. The order of their sums is fixed.
  __device__ void multiply(const std::uint8_t* head, float (&sums)[2][4]) const {
#pragma unroll 1
    for (int byte = 0; byte < format_.bytes(); byte += 2 * kRunBytes) {
      uint4 keys[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) keys[i % 2][i / 2] = load_run(keys_[i / 2], byte + i % 2 * kRunBytes);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint4 column = load_run(head, byte + run * kRunBytes);
        add(sums[0], keys[run][0], keys[run][1], column);
        add(sums[1], keys[run][2], keys[run][3], column);
      }
    }
  }

  __device__ void add(float (&sums)[4], uint4 upper, uint4 lower, uint4 column) const {
    if (format_.is_bfloat16) return add_run<true>(sums, upper, lower, column);
    add_run<false>(sums, upper, lower, column);
  }

  UnscaledKeys format_;
  const std::uint8_t* keys_[4];
};

// As ScaledOperands.
struct UnscaledOperands {
  using Options = UnscaledKeys;
  struct alignas(16) Octet {};  // queries stay where they are

  static Options options(const IndexerParams& params) { return params.unscaled; }

  template <class RowAt>
  __device__ static void load(const PagedParams& /*params*/, RowAt /*row_at*/, int /*num_rows*/, Octet* /*octets*/) {}

  template <bool kReadOnce, class Visit>
  __device__ static void for_each_key(const PagedCache& cache, Options format, const TableLine& line, int begin_tile,
                                      int end_tile, int end_position, Visit visit) {
    const auto slot_at = [&](int position) { return position < end_position ? line.slot(cache, position) : -1; };
    int position = begin_tile * gpu::kTileKeys + Warp::index() * Warp::kThreads + UnscaledOperand::own_key();
    int slot = slot_at(position);
#pragma unroll 1
    for (; position < end_tile * gpu::kTileKeys; position += Team::kThreads) {
      // The next keys travel to L2 while these are scored.
      const int next_slot = slot_at(position + Team::kThreads);
#pragma unroll
      for (int byte = 0; byte < 512; byte += 128) {
        if (next_slot >= 0 && byte < format.bytes()) ptx::prefetch_to_l2(format.values(cache, next_slot) + byte);
      }
      visit(position, slot, UnscaledOperand(cache, format, slot));
      slot = next_slot;
    }
  }
};

}  // namespace kvsieve::portable
