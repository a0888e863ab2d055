// Where a key's bytes are. A page holds its keys' values, then their scales. Flat keys are pages of one key whose
// scales lie in an array of their own.
#pragma once

#include <cstdint>

#include "base/portability.h"

namespace kvsieve {

inline constexpr int kHeadDim = 128;
inline constexpr int kScaleBytes = 4;  // one float32, or for FP4 a UE8M0 byte for each group
inline constexpr int kFp4ValuesPerScale = 32;
inline constexpr int kFp8KeyBytes = kHeadDim + kScaleBytes;
inline constexpr int kFp4KeyBytes = kHeadDim / 2 + kScaleBytes;

// A key's values are contiguous in chunks of this many bytes, in every layout.
inline constexpr int kChunkBytes = 16;

// Queries have the format of the keys.
enum class KeyFormat : std::uint8_t { kFp8, kFp8Fnuz, kFp4 };

KVSIEVE_HOST_DEVICE constexpr int value_bytes(KeyFormat format) {
  return format == KeyFormat::kFp4 ? kHeadDim / 2 : kHeadDim;
}

// Pointers and strides are multiples of 4, the page size is a power of two, and every slot fits an int32.
struct PagedCache {
  std::uint8_t* data = nullptr;
  std::int64_t page_stride_bytes = 0;
  int num_pages = 0;
  int page_shift = 0;
  std::uint8_t* scales = nullptr;  // those of page 0
  std::int64_t scales_stride_bytes = 0;
  KeyFormat format = KeyFormat::kFp8;
  bool preshuffled = false;  // the chunks of 16 neighbouring keys are interleaved; 8-bit formats, pages of 16 or more

  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_size() const { return 1 << page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_of(int slot) const { return slot >> page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset_of(int slot) const { return slot & (page_size() - 1); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* page(int id) const { return data + id * page_stride_bytes; }

  // A key's first chunk. The others follow at chunk_stride().
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values(int slot) const {
    const int offset = offset_of(slot);
    const int byte =
        preshuffled ? (offset & ~15) * kHeadDim + (offset & 15) * kChunkBytes : offset * value_bytes(format);
    return page(page_of(slot)) + byte;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int chunk_stride() const { return preshuffled ? 16 * kChunkBytes : kChunkBytes; }

  // For FP4 these are four UE8M0 bytes, and no float.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float* scale(int slot) const {
    return reinterpret_cast<float*>(scales + page_of(slot) * scales_stride_bytes) + offset_of(slot);
  }
};

}  // namespace kvsieve
