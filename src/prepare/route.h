// From the queries of a prepare_ call and a card to its kernel.
#pragma once

#include "cuda/card.h"

namespace kvsieve::gpu {

// The lanes that share a query: 32, 16 or 4.
inline int query_lanes(int num_queries, const Card& card) {
  const int queries_per_sm = ceil_div(num_queries, card.facts.num_sms);
  if (queries_per_sm <= card.tuning.max_warp_queries_per_sm) return 32;
  return queries_per_sm <= card.tuning.max_half_warp_queries_per_sm ? 16 : 4;
}

}  // namespace kvsieve::gpu
