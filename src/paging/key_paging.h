// Block tables as the calls that store keys read them. Their kernels are so short that the steps to an address count.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "base/portability.h"

namespace kvsieve {

// An IndexArray whose step fits 32 bits, so that a GPU finds an element with one instruction in place of ten.
struct NearIndices {
  const char* data = nullptr;  // null, with a step of 0, for an optional argument that is left out
  int step_bytes = 0;
  int is_int64 = 0;

  // Where an element is, and how to read it.
  struct Place {
    const char* address;
    bool is_int64;

    [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex load() const { return IndexArray{address, 1, is_int64}.raw(0); }
    [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex load_or(int otherwise, bool reads = true) const {
      return IndexArray{address, 1, is_int64}.raw_or(reads, 0, otherwise);
    }
  };

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_given() const { return data != nullptr; }
  KVSIEVE_HOST_DEVICE Place operator[](int i) const { return {data + std::int64_t{i} * step_bytes, is_int64 != 0}; }

  [[nodiscard]] IndexArray array() const { return {data, step_bytes / (is_int64 != 0 ? 8 : 4), is_int64 != 0}; }
};

// What leads from a row to its pages. The members are those of PagedParams. Slots are read as a table with a line for
// each row, whose entries are all one.
struct KeyPaging {
  int num_rows = 0;
  int num_requests = 0;  // without any there is nothing to store
  int num_table_lines = 0;
  int table_line_bytes = 0;
  int max_length = 0;
  NearIndices q_indptr;
  NearIndices table_rows;
  NearIndices table;
  bool holds_slots = false;

  // raw_line_of, in these terms.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex line_of(int request) const { return table_rows[request].load_or(request); }

  // The entry for a request's key, which is on its page number `page`. Without one it is outside every cache.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex entry(bool is_live, RawIndex line, int key, int page) const {
    const bool is_held = is_live & line.below(num_table_lines) & (key < max_length);
    NearIndices::Place place = table[is_held ? page : 0];
    place.address += std::int64_t{is_held ? line.low : 0} * table_line_bytes;
    return place.load_or(INT32_MAX, is_held);
  }
};

}  // namespace kvsieve
