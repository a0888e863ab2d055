// Fetches the next keys a few cache lines at a time, so that their misses hide behind the arithmetic on the last ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/cpu/key_source.h"
#include "formats/token_formats.h"

namespace kvsieve::cpu {

template <int kMaxKeys, int kKeyValues>
class KeyPrefetcher {
  static constexpr int kValuesPerLine = 32;

 public:
  static constexpr int kMaxLines = kMaxKeys * kKeyValues / kValuesPerLine;

  void clear() { num_lines_ = num_fetched_ = 0; }

  template <class Format>
  void add(const Token& token) {
    add(token.values, Format::kAdjacentBytes / 2);
    if (Format::kRestIsApart && token.rest != nullptr) add(token.rest, Format::kRestBytes / 2);
  }

  void fetch(int count) {
    const int end = std::min(num_fetched_ + count, num_lines_);
    for (; num_fetched_ < end; ++num_fetched_) prefetch(lines_[num_fetched_]);
  }

 private:
  // A vector's first line is fetched at once. Scattered keys miss the TLB, and so their page walks overlap.
  void add(const std::uint16_t* vector, int num_values) {
    prefetch(vector);
    for (int i = kValuesPerLine; i < num_values; i += kValuesPerLine) lines_[num_lines_++] = vector + i;
  }

  // Into L2: the first level is full of what is being worked on.
  [[gnu::always_inline]] static void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

  int num_lines_ = 0;
  int num_fetched_ = 0;
  std::array<const std::uint16_t*, kMaxLines> lines_;
};

}  // namespace kvsieve::cpu
