#include "binding/workspace.h"

#include <bit>
#include <cstdint>

#include "base/checks.h"

namespace kvsieve::ffi {

Context context_with_workspace(Arguments& arguments, const Tensor& first, const char* first_name) {
  const Tensor workspace = arguments.tensor();
  Context context = arguments.context(first.device);
  context.workspace_is_clean = arguments.integer() != 0;
  context.workspace = std::bit_cast<void*>(arguments.integer());
  context.workspace_bytes = arguments.integer();
  if (workspace.given()) {
    const Argument owner(arguments.call(), first_name, first);
    owner.sibling("workspace", workspace).dtype({DType::kUInt8}).shape({"bytes"}).contiguous_from(0);
    context.workspace = workspace.data;
    context.workspace_bytes = workspace.shape[0];
  }
  return context;
}

}  // namespace kvsieve::ffi
