#include "binding/call.h"

#include <bit>

#include "base/checks.h"
#include "binding/torch.h"
#include "formats/format_names.h"
#include "formats/token_formats.h"

namespace kvsieve::ffi {

template <class Format>
concept NamedToken = requires { Format::kPublicName; };

int& max_sms() {
  thread_local int count = 0;
  return count;
}

Tensor Call::tensor(const char* kind, const char* name) {
  if (first_name_ != nullptr) return take(kind, name, &Arguments::tensor);
  first_name_ = name;
  return first_ = take(kind, name, &Arguments::tensor);
}

std::optional<MlaCacheFormat> Call::token_format(const char* name) {
  const auto text = take("str?", name, &Arguments::optional_text);
  if (!text) return std::nullopt;
  std::optional<MlaCacheFormat> format;
  TokenFormats::for_each([&]<NamedToken Format>(Format) {
    if (argument_name<Format>() == *text) format = Format::kPublicName;
  });
  if (format) return format;
  fail(arguments_->call(), name, " is '", std::string(*text), "', expected ",
       TokenFormats::alternatives([]<NamedToken Format>(Format) { return "'" + argument_name<Format>() + "'"; }));
}

void Call::list(const char* kind, const char* name) { parameters_->append(kind).append(" ").append(name).append("\n"); }

// After its declared parameters, a call that needs scratch memory gets whether its workspace is clean, and the address
// and size of fresh memory, which stands in for a workspace that is left out.
Context Call::context() {
  Context context{.max_sms = max_sms()};
  if (first_.device.type == DeviceType::kCuda) {
    context.stream = current_stream(first_.device.index);
  } else {
    context.num_threads = num_threads();
  }
  if (!arguments_->empty()) {
    context.workspace_is_clean = arguments_->flag();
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
