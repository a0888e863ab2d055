// Where a key's bytes are. A page holds its keys' values, then their scales. Flat keys are pages of one key whose
// scales lie in an array of their own.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "formats/key_formats.h"

namespace kvsieve {

// Pointers and strides are multiples of 4, the page size is a power of two, and every slot fits an int32.
struct PagedCache {
  std::uint8_t* data = nullptr;
  std::int64_t page_stride_bytes = 0;
  int num_pages = 0;
  int page_shift = 0;
  std::uint8_t* scales = nullptr;  // those of page 0
  std::int64_t scales_stride_bytes = 0;
  KeyFormat format{};
  bool preshuffled = false;  // the chunks of 16 neighbouring keys are interleaved; 8-bit formats, pages of 16 or more

  // An entry of a table names a granule: a page, or in the tables that are made of candidate blocks, a part of one.
  int granule_shift = page_shift;
  int num_granules = num_pages;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int granule_size() const { return 1 << granule_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int granule_of(int slot) const { return slot >> granule_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int slot_in(int granule, int position) const {
    return (granule << granule_shift) + (position & (granule_size() - 1));
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_size() const { return 1 << page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int page_of(int slot) const { return slot >> page_shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset_of(int slot) const { return slot & (page_size() - 1); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* page(int id) const { return data + id * page_stride_bytes; }

  // A key's first chunk. The others follow at chunk_stride().
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values(int slot) const {
    const int offset = offset_of(slot);
    const int byte =
        preshuffled ? (offset & ~15) * key_dim(format) + (offset & 15) * kChunkBytes : offset * value_bytes(format);
    return page(page_of(slot)) + byte;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int chunk_stride() const { return preshuffled ? 16 * kChunkBytes : kChunkBytes; }

  // With block scales these are their bytes, and no float.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float* scale(int slot) const {
    return reinterpret_cast<float*>(scales + page_of(slot) * scales_stride_bytes) + offset_of(slot);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE CodePlace place(int slot) const {
    return {values(slot), reinterpret_cast<std::uint8_t*>(scale(slot)), chunk_stride()};
  }
};

}  // namespace kvsieve
