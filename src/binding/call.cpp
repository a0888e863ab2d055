#include "binding/call.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <bit>

#include "base/checks.h"

namespace kvsieve::ffi {

int& max_sms() {
  thread_local int count = 0;
  return count;
}

void Call::remember_first(const char* name) {
  first_name_ = name;
  if (arguments_ != nullptr) first_ = Arguments(*arguments_).tensor();
}

void Call::list(const char* kind, const char* name) { parameters_->append(kind).append(" ").append(name).append("\n"); }

// After the declared parameters come the CPU's threads. A call that needs scratch memory then gets whether its
// workspace is clean, and the address and size of fresh memory, which stands in for a workspace that is left out.
Context Call::context() {
  // While it converts a call's first tensor that is not plainly on the CPU, tvm-ffi asks PyTorch for the current stream
  // of that tensor's device and keeps it for this thread. Pinned memory counts too, so it must not come first.
  const Device device = first_.device;
  Context context{.stream = device.type == DeviceType::kCuda ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr,
                  .num_threads = static_cast<int>(arguments_->integer()),
                  .max_sms = max_sms()};
  if (!arguments_->empty()) {
    context.workspace_is_clean = arguments_->integer() != 0;
    context.workspace = std::bit_cast<void*>(arguments_->integer());
    context.workspace_bytes = arguments_->integer();
  }
  // C++ callers pass a pointer and a size, so the checks that only a tensor needs are here.
  if (workspace_.given()) {
    const Argument owner(arguments_->call(), first_name_, first_);
    owner.sibling("workspace", workspace_).dtype({DType::kUInt8}).shape({"bytes"}).contiguous_from(0);
    context.workspace = workspace_.data;
    context.workspace_bytes = workspace_.shape[0];
  }
  return context;
}

}  // namespace kvsieve::ffi
