// Between tvm-ffi's C calling convention and kvsieve's types. The C ABI alone is used, because it is the stable part.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// Hands out a function's arguments from left to right.
class Arguments {
 public:
  Arguments(const char* call, std::span<const TVMFFIAny> values) : call_(call), values_(values) {}

  [[nodiscard]] const char* call() const { return call_; }

  Tensor tensor();  // None is a tensor that is not given
  std::int64_t integer();
  std::optional<std::int64_t> optional_integer();
  double real();
  std::optional<double> optional_real();
  std::string_view text();
  Device device();  // from a CUDA device's index, or -1 for the CPU

  [[nodiscard]] bool empty() const { return values_.empty(); }

 private:
  const TVMFFIAny& next();

  const char* call_;
  std::span<const TVMFFIAny> values_;
};

TVMFFIAny none();
TVMFFIAny to_any(std::int64_t value);
TVMFFIAny to_any(std::string_view text);

// Runs `body`, and turns an exception into the Python error of the same meaning. Returns tvm-ffi's status.
int run(TVMFFIAny (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept;

}  // namespace kvsieve::ffi

// Exports `body`, which takes Arguments&, as the module's function <name>.
#define KVSIEVE_FFI_EXPORT_AS(name, body)                                                                \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, std::int32_t count, \
                                                     TVMFFIAny* result) {                                \
    return kvsieve::ffi::run(body, {#name, {values, static_cast<std::size_t>(count)}}, result);          \
  }

// For a question with a few numbers as arguments. A call on tensors is declared through call.h.
#define KVSIEVE_FFI_EXPORT(name) KVSIEVE_FFI_EXPORT_AS(name, kvsieve::ffi::name)
