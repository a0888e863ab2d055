// The one reading of a block table. A request has the line that table_rows gives it, or else the line of its own
// number. A line outside the table holds no keys.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "base/portability.h"

namespace kvsieve {

// A caller's int32 or int64 matrix.
struct IndexLines {
  IndexArray first;         // line 0; left out if there is no matrix
  std::int64_t stride = 0;  // in elements

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool given() const { return first.data != nullptr; }
  KVSIEVE_HOST_DEVICE IndexArray operator[](std::int64_t line) const { return first.shifted(line * stride); }
};

KVSIEVE_HOST_DEVICE std::int64_t line_of(const IndexArray& table_rows, int request) {
  return table_rows.data != nullptr ? table_rows[request] : request;
}

// The same without a branch, so that a GPU's load overlaps others.
KVSIEVE_HOST_DEVICE RawIndex raw_line_of(const IndexArray& table_rows, int request) {
  return table_rows.raw_or(true, request, request);
}

struct BlockTable : IndexLines {
  std::int64_t num_lines = 0;

  // A request's line, or -1 if that is outside the table.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::int64_t find_line(const IndexArray& table_rows, int request) const {
    const std::int64_t line = line_of(table_rows, request);
    return line >= 0 && line < num_lines ? line : -1;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool has(RawIndex line) const {
    return line.below(static_cast<int>(lesser<std::int64_t>(num_lines, INT32_MAX)));
  }
};

}  // namespace kvsieve
