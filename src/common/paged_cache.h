// The paged FP8 key cache: a page holds its keys' E4M3 values, then their float32 scales.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace kvsieve {

inline constexpr int kHeadDim = 128;
inline constexpr int kFp8KeyBytes = kHeadDim + 4;

// `data` and `page_stride_bytes` are multiples of 4, the page size is a power of two, and every slot fits an int32.
struct PagedCache {
  std::uint8_t* data = nullptr;
  std::int64_t page_stride_bytes = 0;
  int num_pages = 0;
  int page_shift = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_size() const { return 1 << page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_of(int slot) const { return slot >> page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset_of(int slot) const { return slot & (page_size() - 1); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* page(int id) const { return data + id * page_stride_bytes; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values(int slot) const {
    return page(page_of(slot)) + std::int64_t{offset_of(slot)} * kHeadDim;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE float* scale(int slot) const {
    return reinterpret_cast<float*>(page(page_of(slot)) + std::int64_t{page_size()} * kHeadDim) + offset_of(slot);
  }
};

}  // namespace kvsieve
