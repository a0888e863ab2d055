// From a cache's format and a call's heads to the scorer that serves them, on either GPU back end.
#pragma once

#include <algorithm>
#include <bit>

#include "base/portability.h"
#include "cuda/device.h"
#include "formats/key_formats.h"

namespace kvsieve::gpu {

// Hopper's scorers are compiled for each of these formats and each padded head count. The portable one takes any.
template <class Format>
concept ForHopper = Format::Code::kIsOcp && Format::kDim == 128;

struct ScorerRoute {
  Backend backend;
  int padded_heads;  // the heads that a product pays for
};

// `backend` is a GPU's.
inline ScorerRoute route_scorer(Backend backend, KeyFormat format, int num_heads, bool is_unscaled = false) {
  if (backend == Backend::kHopper && !is_unscaled &&
      KeyFormats::is(format, []<class Format>(Format) { return ForHopper<Format>; })) {
    return {backend, std::max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(num_heads))), 32)};
  }
  return {Backend::kPortable, round_up(num_heads, 8)};
}

}  // namespace kvsieve::gpu
