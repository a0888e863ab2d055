// Between tvm-ffi's C calling convention and kvsieve's types. The C ABI alone is used, because it is the stable part.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// Hands out a call's arguments from left to right.
class Arguments {
 public:
  Arguments(const char* call, std::span<const TVMFFIAny> values) : call_(call), values_(values) {}

  [[nodiscard]] const char* call() const { return call_; }

  Tensor tensor();  // None is a tensor that is not given
  std::int64_t integer();
  std::optional<std::int64_t> optional_integer();
  double real();
  std::optional<double> optional_real();
  CacheLayout layout() { return integer() != 0 ? CacheLayout::kPreshuffled : CacheLayout::kPlain; }
  ScaleRounding scale_rounding() { return integer() != 0 ? ScaleRounding::kUpToPowerOfTwo : ScaleRounding::kNone; }
  Device device();  // from a CUDA device's index, or -1 for the CPU

  // From a count of CPU threads. The stream is the caller's current one on `device`.
  Context context(Device device);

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

// Exports kvsieve::ffi::<name>(Arguments&) as the module's function <name>.
#define KVSIEVE_FFI_EXPORT(name)                                                                              \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, std::int32_t count,      \
                                                     TVMFFIAny* result) {                                     \
    return kvsieve::ffi::run(kvsieve::ffi::name, {#name, {values, static_cast<std::size_t>(count)}}, result); \
  }
