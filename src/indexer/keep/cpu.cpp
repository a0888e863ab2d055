// The last keys of `keep`, on the CPU.
#include "indexer/keep/last_keys.h"

namespace kvsieve::cpu {

void write_last_keys(const LastKeys& keys, const Context& /*context*/) {
  for (int row = 0; row < keys.indexer.num_rows; ++row) {
    const int length = keys.indexer.length(row);
    if (!keys.may_be_missing(row, length)) continue;
    const TableLine line = keys.indexer.table_line(row);
    for (int position = length - 1, written = 0; position >= length - keys.count; --position) {
      if (const int slot = line.slot(keys.indexer.cache, position); slot >= 0)
        keys.write(row, written++, slot, position);
    }
  }
}

}  // namespace kvsieve::cpu
