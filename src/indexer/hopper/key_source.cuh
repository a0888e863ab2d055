// How tiles of keys get from a cache into shared memory.
#pragma once

#include <cuda.h>

#include "indexer/params.h"

namespace kvsieve::hopper {

// A tile is loaded in boxes: runs of keys that are neighbours in memory.
struct KeySource {
  enum class Route {
    kPages,  // the copy engine brings each box's values and scales
    kFlat,   // it brings the values, from any key on, and the scales where they are aligned for it
    kWords,  // boxes of one key, copied word by word, for small, unaligned or preshuffled pages
  };

  CUtensorMap values;
  int box_shift;
  Route route;
};

KeySource make_key_source(const IndexerParams& params);

}  // namespace kvsieve::hopper
