// Declares a call on tensors: its parameters, their kinds and their order.
//
// A declaration is a function that takes each parameter from a Call, by name, and ends with Call::run. At import it
// runs once without arguments, and the Call lists what it is asked for. Python builds the op's schema and the eager
// path from that list, so both sides always agree. A declaration must therefore ask for the same parameters whatever
// their values, and in a defined order: in statements or braces, never in the arguments of one function.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "binding/ffi.h"
#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/mla_cache.h"
#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// The budget of SMs for the calls of this thread, as Context takes it.
int& max_sms();

class Call {
 public:
  explicit Call(Arguments& arguments) : arguments_(&arguments) {}
  // Appends a line "<kind> <name>" for each parameter, and runs nothing.
  explicit Call(std::string& parameters) : parameters_(&parameters) {}

  // The first parameter is a tensor on the device that runs the call.
  Tensor input(const char* name) { return tensor("Tensor", name); }
  Tensor optional_input(const char* name) { return tensor("Tensor?", name); }
  Tensor output(const char* name) { return tensor("Tensor!", name); }  // also one that is updated in place
  Tensor optional_output(const char* name) { return tensor("Tensor!?", name); }
  // Tensors that the call takes only in an integer dtype. They cannot need a gradient, which saves Python some checks.
  Tensor indices(const char* name) { return tensor("IntTensor", name); }
  Tensor optional_indices(const char* name) { return tensor("IntTensor?", name); }
  Tensor integer_output(const char* name) { return tensor("IntTensor!", name); }
  Tensor optional_integer_output(const char* name) { return tensor("IntTensor!?", name); }

  std::int64_t integer(const char* name) { return take("int", name, &Arguments::integer); }
  std::optional<std::int64_t> optional_integer(const char* name) {
    return take("int?", name, &Arguments::optional_integer);
  }
  double real(const char* name) { return take("float", name, &Arguments::real); }
  std::optional<double> optional_real(const char* name) { return take("float?", name, &Arguments::optional_real); }
  bool flag(const char* name) { return take("bool", name, &Arguments::flag); }

  CacheLayout layout() { return flag("preshuffled") ? CacheLayout::kPreshuffled : CacheLayout::kPlain; }
  std::optional<MlaCacheFormat> token_format(const char* name = "format");
  ScaleRounding scale_rounding() {
    return flag("power_of_two_scales") ? ScaleRounding::kUpToPowerOfTwo : ScaleRounding::kNone;
  }

  // These put the parameter "workspace" into the context.
  void workspace() { workspace_ = optional_integer_output("workspace"); }
  bool unwritten_workspace() { return (workspace_ = optional_input("workspace")).given(); }

  // Calls function(values..., context), with the caller's current stream and without the GIL.
  template <class Function, class... Values>
  void run(Function function, const Values&... values) {
    if (arguments_ == nullptr) return;
    const Context call_context = context();
    // No destructor may take the GIL back: at exit, Python ends a daemon thread there by unwinding its stack.
    PyThreadState* const thread = PyEval_SaveThread();
    try {
      function(values..., call_context);
    } catch (...) {
      PyEval_RestoreThread(thread);
      throw;
    }
    PyEval_RestoreThread(thread);
  }

 private:
  template <class Value>
  Value take(const char* kind, const char* name, Value (Arguments::*read)()) {
    if (arguments_ != nullptr) return (arguments_->*read)();
    list(kind, name);
    return {};
  }

  Tensor tensor(const char* kind, const char* name);
  void list(const char* kind, const char* name);
  Context context();

  Arguments* arguments_ = nullptr;
  std::string* parameters_ = nullptr;
  const char* first_name_ = nullptr;
  Tensor first_;
  Tensor workspace_;
};

template <void (*kDeclaration)(Call&)>
PyObject* run_call(Arguments& arguments) {
  Call call(arguments);
  kDeclaration(call);
  return none();
}

template <void (*kDeclaration)(Call&)>
PyObject* list_parameters(Arguments& /*arguments*/) {
  std::string parameters;
  Call call(parameters);
  kDeclaration(call);
  return to_python(parameters);
}

}  // namespace kvsieve::ffi

// Exports the declaration kvsieve::ffi::<name>(Call&) as the module's functions <name> and <name>_parameters.
#define KVSIEVE_FFI_CALL(name)                                            \
  KVSIEVE_FFI_EXPORT_AS(name, kvsieve::ffi::run_call<kvsieve::ffi::name>) \
  KVSIEVE_FFI_EXPORT_AS(name##_parameters, kvsieve::ffi::list_parameters<kvsieve::ffi::name>)
