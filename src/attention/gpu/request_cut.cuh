// How a request of dense attention is divided into work items.
#pragma once

#include <cmath>

#include "attention/gpu/work_item.cuh"
#include "attention/params.h"
#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"

namespace kvsieve::gpu {

// To about two units in the last place.
__device__ __forceinline__ float divide(float dividend, float divisor) { return dividend * ptx::reciprocal(divisor); }

template <int kTileQueries, int kTileKeys>
struct RequestCut {
  int queries;
  int query_tiles;
  int key_tiles;
  int pieces;

  // `density` is the number of pieces for each tile of keys, below 1.
  __device__ RequestCut(const AttentionParams& params, const AttentionRequest& request, float density)
      : queries(request.num_rows * params.num_heads),
        query_tiles(ceil_div<unsigned>(queries, kTileQueries)),
        key_tiles(queries > 0 ? ceil_div<unsigned>(request.length, kTileKeys) : 0),
        pieces(greater(static_cast<int>(ceilf(static_cast<float>(key_tiles) * density)), 1)) {}

  __device__ int items() const { return query_tiles * pieces; }
  __device__ int partials() const { return pieces > 1 ? queries * pieces : 0; }

  // The tiles of keys that the tiles of queries see, roughly.
  __device__ float work(const AttentionParams& params, const AttentionRequest& request) const {
    const int unseen = params.causal ? lesser(request.num_rows, request.length) / (2 * kTileKeys) : 0;
    return static_cast<float>(query_tiles) * static_cast<float>(key_tiles - unseen);
  }

  // Neighbouring items share keys, and the longest come first. Floats divide faster, and a split request is small
  // enough for them.
  __device__ WorkItem item(const AttentionParams& params, const AttentionRequest& request, int index,
                           int first_partial) const {
    const int piece =
        lesser(static_cast<int>(divide(static_cast<float>(index) + 0.5F, static_cast<float>(query_tiles))), pieces - 1);
    const int skipped = ((piece + 1) * query_tiles - 1 - index) * kTileQueries;
    const int first = request.first_row * params.num_heads + skipped;
    const int count = lesser(queries - skipped, kTileQueries);
    const int length = params.visible(request, params.num_heads.quotient(first + count - 1));
    const float tiles_each =
        divide(static_cast<float>(ceil_div<unsigned>(length, kTileKeys)), static_cast<float>(pieces));
    const auto first_key = [&](int of) { return __float2int_rn(static_cast<float>(of) * tiles_each) * kTileKeys; };
    const int end_key = piece + 1 < pieces ? lesser(first_key(piece + 1), length) : length;
    return {.request = request,
            .first_query = first,
            .num_queries = count,
            .first_key = first_key(piece),
            .common_end = lesser(params.visible(request, params.num_heads.quotient(first)), end_key),
            .end_key = end_key,
            .piece = piece,
            .num_pieces = pieces,
            .first_partial = first_partial + skipped * pieces + piece};
  }
};

}  // namespace kvsieve::gpu
