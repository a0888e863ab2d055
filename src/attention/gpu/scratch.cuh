// Attention's use of a workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvsieve/limits.h"
#include "select/counters.cuh"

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

  // Enough for four rounds of pieces with 64 queries. It also bounds a query's pieces.
  static int max_capacity(int num_sms) { return 4 * 64 * std::min(num_sms, 240); }

  static std::size_t bytes(int capacity) {
    return kCounterBytes + sizeof(Partial) * (capacity + 1) + sizeof(float) * kLatentDim * capacity + kValueAlignment;
  }

  static AttentionScratch at(void* workspace, int capacity) {
    auto* header = reinterpret_cast<Partial*>(static_cast<std::byte*>(workspace) + kCounterBytes);
    const auto values = round_up(reinterpret_cast<std::uintptr_t>(header + 1 + capacity), kValueAlignment);
    return {static_cast<std::uint32_t*>(workspace), reinterpret_cast<int*>(header), header + 1,
            reinterpret_cast<float*>(values), capacity};
  }

 private:
  static constexpr std::uintptr_t kValueAlignment = 128;
};

}  // namespace kvsieve::gpu
