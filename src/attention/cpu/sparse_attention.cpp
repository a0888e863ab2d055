// sparse_mla_attention on the CPU: a tile is a few heads of one row.
#include <algorithm>

#include "attention/backends.h"
#include "attention/cpu/listed_keys.h"
#include "attention/cpu/tile_queue.h"

namespace kvsieve::cpu {

void attend(const SparseParams& params, const Context& context) {
  const ListedKeys keys(params);
  TileQueue queue(params, keys, context);
  for (int row = 0; row < params.num_rows; ++row) {
    const int length = params.lists[0].count(row) + params.lists[1].count(row);
    for (int head = 0; head < params.num_heads; head += kTileQueries) {
      queue.add({row, row * params.num_heads + head, std::min(params.num_heads - head, kTileQueries), length});
    }
  }
  queue.flush();
}

}  // namespace kvsieve::cpu
