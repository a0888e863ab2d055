#include "binding/workspace.h"

#include <bit>
#include <cstdint>

#include "common/checks.h"

namespace kvsieve::ffi {

Context context_with_workspace(Arguments& arguments, const Tensor& first, const char* first_name) {
  const Tensor workspace = arguments.tensor();
  Context context = arguments.context(first.device);
  if (workspace.given()) {
    const Argument owner(arguments.call(), first_name, first);
    owner.sibling("workspace", workspace).dtype({DType::kUInt8}).shape({"bytes"}).contiguous_from(0);
    context.workspace = workspace.data;
    context.workspace_bytes = workspace.shape[0];
  }
  return context;
}

Context context_with_scratch(Arguments& arguments, const Tensor& first, const char* first_name) {
  Context context = context_with_workspace(arguments, first, first_name);
  if (const std::int64_t address = arguments.integer(); address != 0) {
    context.workspace = std::bit_cast<void*>(address);
    context.workspace_bytes = arguments.integer();
    context.workspace_is_clean = false;
  }
  return context;
}

}  // namespace kvsieve::ffi
