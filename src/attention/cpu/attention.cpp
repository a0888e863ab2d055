// mla_attention on the CPU: a tile is a few queries of one request.
#include <algorithm>

#include "attention/backends.h"
#include "attention/cpu/paged_keys.h"
#include "attention/cpu/tile_queue.h"

namespace kvsieve::cpu {

void attend(const AttentionParams& params, const Context& context) {
  const PagedKeys keys(params);
  TileQueue queue(params, keys, context);
  int query = 0;  // it never goes back, so no two tiles write one row even if q_indptr falls
  for (int index = -1; index <= params.num_requests; ++index) {
    const AttentionRequest request = params.request(index);
    const int end = (request.first_row + request.num_rows) * params.num_heads;
    while (query < end) {
      const int count = std::min(end - query, kTileQueries);
      queue.add({index, query, count, params.visible(request, (query + count - 1) / params.num_heads)});
      query += count;
    }
  }
  queue.flush();
}

}  // namespace kvsieve::cpu
