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
#include "formats/widen.cuh"
#include "indexer/gpu/weights.cuh"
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

  // Of the four keys that this lane loads.
  __device__ bool sees(int key) const { return keys_[key] != nullptr; }

  // By a whole warp. heads[o] is head lane / 4 of octet o, or null for zeros. dots[o][key][i] gets the dot product of
  // one of those keys and head 2 * (lane % 4) + i, or NaN if that is not finite. The order of its sum is fixed.
  template <int kOctets>
  __device__ void multiply(const std::uint8_t* const (&heads)[kOctets], float (&dots)[kOctets][4][2]) const {
    float sums[kOctets][2][4] = {};
#pragma unroll 1
    for (int byte = 0; byte < format_.bytes(); byte += 2 * kRunBytes) {
      uint4 keys[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) keys[i % 2][i / 2] = load(keys_[i / 2], byte + i % 2 * kRunBytes);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
#pragma unroll
        for (int o = 0; o < kOctets; ++o) {
          const uint4 head = load(heads[o], byte + run * kRunBytes);
          add(sums[o][0], keys[run][0], keys[run][1], head);
          add(sums[o][1], keys[run][2], keys[run][3], head);
        }
      }
    }
    const float factor = format_.is_bfloat16 ? 1.0F : 0x1p16F;  // widened values are 2^-8 times their own
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = sums[o][i / 4][i % 4];
        dots[o][i / 2][i % 2] = fmaf(sum, 0.0F, sum * factor);
      }
    }
  }

  // As KeyOperand::score.
  template <class Octet>
  __device__ float score(const PagedParams& params, const Octet* /*query*/, int row, int slot) const {
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < params.num_heads; first += 8) {
      const int head = first + Warp::lane() / 4;
      const std::uint8_t* const heads[1] = {head < params.num_heads ? params.query(row, head) : nullptr};
      const float even_weight = gpu::load_weight(params, row, first + Warp::lane() % 4 * 2);
      const float odd_weight = gpu::load_weight(params, row, first + Warp::lane() % 4 * 2 + 1);
      float dots[1][4][2];
      multiply(heads, dots);
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        sums[key] = fmaf(ptx::relu(dots[0][key][0]), even_weight, sums[key]);
        sums[key] = fmaf(ptx::relu(dots[0][key][1]), odd_weight, sums[key]);
      }
    }

    // Four lanes hold parts of four keys; lane c ends with key c.
    const float sum = Warp::fold(Warp::fold(sums[0], sums[1], 1), Warp::fold(sums[2], sums[3], 1), 2);
    return slot >= 0 ? sum : -INFINITY;
  }

 private:
  static constexpr int kRunBytes = 4 * kChunkBytes;  // what four lanes load at once

  __device__ static uint4 load(const std::uint8_t* vector, int first_byte) {
    if (vector == nullptr) return {};
    return __ldca(reinterpret_cast<const uint4*>(vector + first_byte) + Warp::lane() % 4);
  }

  // `upper` and `lower` are of the keys in rows lane / 4 and lane / 4 + 8 of the product.
  __device__ void add(float (&sums)[4], uint4 upper, uint4 lower, uint4 head) const {
    if (format_.is_bfloat16) {
      ptx::mma_16x8x16_bfloat(sums, {upper.x, lower.x, upper.y, lower.y}, head.x, head.y);
      ptx::mma_16x8x16_bfloat(sums, {upper.z, lower.z, upper.w, lower.w}, head.z, head.w);
    } else {
      add_e4m3(sums, upper.x, lower.x, head.x);
      add_e4m3(sums, upper.y, lower.y, head.y);
      add_e4m3(sums, upper.z, lower.z, head.z);
      add_e4m3(sums, upper.w, lower.w, head.w);
    }
  }

  __device__ static void add_e4m3(float (&sums)[4], std::uint32_t upper, std::uint32_t lower, std::uint32_t head) {
    const auto odd = [](std::uint32_t word) { return widen_odd_bytes_or_nan(word); };
    ptx::mma_16x8x16(sums, {odd(upper << 8), odd(lower << 8), odd(upper), odd(lower)}, odd(head << 8), odd(head));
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
