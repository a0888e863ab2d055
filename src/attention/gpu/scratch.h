// Attention's use of a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/workspace.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

// A query's result over one piece of its keys. Those of a query are neighbours, in the order of the pieces.
struct alignas(16) Partial {
  float lse;  // base 2
  float top;  // the largest logit, likewise
  int query;  // row * heads + head
  std::uint16_t piece;
  std::uint16_t num_pieces;
};

struct AttentionScratch {
  std::uint32_t* tickets = nullptr;  // zero before a launch and after it; null if there is a block for each item
  int* num_partials = nullptr;       // for dense attention; null if no row may be split
  Partial* partials = nullptr;
  float* values = nullptr;  // kLatentDim for each partial; each 16 go in the order 0 1 8 9 2 3 10 11 ..
  int capacity = 0;         // in partials

  static std::size_t bytes(int capacity) { return values_part(capacity).end(); }

  static AttentionScratch at(void* workspace, int capacity) {
    const auto values =
        round_up(reinterpret_cast<std::uintptr_t>(values_part(capacity).in(workspace)), kValueAlignment);
    return {counters_part().in<std::uint32_t>(workspace), count_part().in<int>(workspace),
            partials_part(capacity).in<Partial>(workspace),
            reinterpret_cast<float*>(values),  // NOLINT(performance-no-int-to-ptr)
            capacity};
  }

 private:
  static constexpr std::uintptr_t kValueAlignment = 128;  // in memory, which is more than a workspace has

  static WorkspacePart count_part() { return counters_part().then(sizeof(Partial)); }
  static WorkspacePart partials_part(int capacity) { return count_part().then(sizeof(Partial) * capacity); }
  static WorkspacePart values_part(int capacity) {
    return partials_part(capacity).then(sizeof(float) * kLatentDim * capacity + kValueAlignment);
  }
};

}  // namespace kvsieve::gpu
