#include "base/call_checks.h"

#include "base/checks.h"

namespace kvsieve {

Tensor check_workspace(const char* call, const Context& context, std::size_t needed_bytes, std::optional<int> k) {
  constexpr int kAlignment = 16;
  if (needed_bytes == 0) return {};
  const std::size_t bytes = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (bytes < needed_bytes) {
    fail(call, "workspace has ", bytes, " bytes, expected at least ", needed_bytes,
         k ? " for k = " + std::to_string(*k) : "");
  }
  const Tensor memory = contiguous(context.workspace, DType::kUInt8, {static_cast<std::int64_t>(needed_bytes)});
  Argument(call, "workspace", memory).aligned(kAlignment, 0);
  return memory;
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
