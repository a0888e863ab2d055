// Fetches the next keys a few cache lines at a time, so that their misses hide behind the arithmetic on the last ones.
#pragma once

#include <algorithm>
#include <array>

namespace kvsieve::cpu {

template <int kMaxKeys, int kKeyBytes>
class KeyPrefetcher {
  static constexpr int kLineBytes = 64;

 public:
  static constexpr int kMaxLines = kMaxKeys * kKeyBytes / kLineBytes;

  void clear() { num_lines_ = num_fetched_ = 0; }

  // A vector's first line is fetched at once. Scattered keys miss the TLB, and so their page walks overlap.
  void add(const void* vector, int bytes) {
    prefetch(vector);
    for (int i = kLineBytes; i < bytes; i += kLineBytes) lines_[num_lines_++] = static_cast<const char*>(vector) + i;
  }

  void fetch(int count) {
    const int end = std::min(num_fetched_ + count, num_lines_);
    for (; num_fetched_ < end; ++num_fetched_) prefetch(lines_[num_fetched_]);
  }

 private:
  // Into L2: the first level is full of what is being worked on.
  [[gnu::always_inline]] static void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

  int num_lines_ = 0;
  int num_fetched_ = 0;
  std::array<const void*, kMaxLines> lines_;
};

}  // namespace kvsieve::cpu
