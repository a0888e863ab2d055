#include "common/call_checks.h"

#include <cstdlib>

#include "common/checks.h"

namespace kvsieve {

void check_workspace(const char* call, const Context& context, std::size_t needed_bytes, std::optional<int> k) {
  constexpr int kAlignment = 16;
  if (needed_bytes == 0) return;
  const std::size_t bytes = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (bytes < needed_bytes) {
    fail(call, "workspace has ", bytes, " bytes, expected at least ", needed_bytes,
         k ? " for k = " + std::to_string(*k) : "");
  }
  const Tensor memory = contiguous(context.workspace, DType::kUInt8, {static_cast<std::int64_t>(bytes)});
  Argument(call, "workspace", memory).aligned(kAlignment, 0);
}

bool rows_overlap(const void* a, std::int64_t a_stride, const void* b, std::int64_t b_stride, std::int64_t rows,
                  int k) {
  if (a == nullptr || b == nullptr || rows == 0) return false;
  const std::int64_t distance = std::abs(reinterpret_cast<std::intptr_t>(a) - reinterpret_cast<std::intptr_t>(b)) / 4;
  if (a_stride != b_stride) return distance < k;
  const std::int64_t row = distance / a_stride;
  const std::int64_t column = distance % a_stride;
  return (row < rows && column < k) || (row + 1 < rows && a_stride - column < k);
}

std::int64_t check_element(const char* call, const char* noun, const char* name, const IndexArray& values, int index,
                           std::int64_t most) {
  const std::int64_t value = values[index];
  if (value < 0 || value > most) {
    fail(call, noun, " ", index, ": ", name, "[", index, "] is ", value, ", expected 0 to ", most);
  }
  return value;
}

}  // namespace kvsieve
