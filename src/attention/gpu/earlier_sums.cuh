// Keeps the sums of a long row in two parts.
//
// A tensor core cuts each product to about 25 bits of the sum that it joins. Behind one strong key, a long tail of weak
// ones would add nothing at all. So the sums are set aside every so many keys, and start again from zero.
#pragma once

#include "attention/route.h"

namespace kvsieve::gpu {

// How far an item has come, by the keys before its current tile.
class Progress {
 public:
  __device__ explicit Progress(int keys_before) : keys_before_(keys_before) {}

  // Whether some sums are set aside by the start of this tile.
  __device__ bool is_long() const { return __builtin_expect(keys_before_ >= kSpanKeys, false); }
  __device__ bool starts_span() const { return is_long() && keys_before_ % kSpanKeys == 0; }
  __device__ bool ends_first_span() const { return keys_before_ == kSpanKeys; }

 private:
  int keys_before_;
};

// A thread's part. It lives in local memory, which short rows never touch. Value i belongs to query
// Layout::query_index(i) of the thread's kQueries.
template <int kValues, int kQueries, class Layout>
class EarlierSums {
 public:
  // At the start of each tile.
  __device__ void advance(Progress progress, float (&sums)[kValues]) {
    if (!progress.starts_span()) return;
    if (!progress.ends_first_span()) add_to(sums);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      sums_[i] = sums[i];
      sums[i] = 0.0F;
    }
#pragma unroll
    for (int query = 0; query < kQueries; ++query) factors_[query] = 1.0F;
  }

  // This and the next are for an item whose progress is_long().
  __device__ void rescale(int query, float factor) {
    if (factor != 1.0F) factors_[query] = factors_[query] * factor;
  }

  __device__ void add_to(float (&sums)[kValues]) const {
    float factors[kQueries];
#pragma unroll
    for (int query = 0; query < kQueries; ++query) factors[query] = factors_[query];
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = fmaf(sums_[i], factors[Layout::query_index(i)], sums[i]);
  }

 private:
  volatile float sums_[kValues];
  volatile float factors_[kQueries];
};

// For products whose rows are queries, of which a lane has two.
struct QueriesAsRows {
  __device__ static constexpr int query_index(int value) { return value / 2 % 2; }
};

template <int kValues>
struct EarlierRowSums : EarlierSums<kValues, 2, QueriesAsRows> {
  __device__ void rescale_rows(Progress progress, float2 factors) {
    if (!progress.is_long()) return;
    this->rescale(0, factors.x);
    this->rescale(1, factors.y);
  }
};

}  // namespace kvsieve::gpu
