// Between Python's objects and kvsieve's types.
#pragma once

#include <Python.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string_view>

#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// Thrown where Python already holds the error.
struct PythonError : std::exception {};

// Hands out a function's arguments from left to right.
class Arguments {
 public:
  Arguments(const char* call, std::span<PyObject* const> values) : call_(call), values_(values) {}

  [[nodiscard]] const char* call() const { return call_; }

  PyObject* next();
  Tensor tensor();  // None is a tensor that is not given
  std::int64_t integer();
  std::optional<std::int64_t> optional_integer();
  double real();
  std::optional<double> optional_real();
  bool flag();
  std::string_view text();
  std::optional<std::string_view> optional_text();
  Device device();  // from a CUDA device's index, or -1 for the CPU

  [[nodiscard]] bool empty() const { return values_.empty(); }

 private:
  const char* call_;
  std::span<PyObject* const> values_;
};

PyObject* none();
PyObject* to_python(std::int64_t value);
PyObject* to_python(std::string_view text);

// Runs `body`, and turns an exception into the Python error of the same meaning.
PyObject* run(PyObject* (*body)(Arguments&), Arguments arguments);

// Adds a function to the module, before that is imported.
struct Export {
  Export(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t));
};

}  // namespace kvsieve::ffi

// Exports `body`, which takes Arguments&, as the module's function <name>.
#define KVSIEVE_FFI_EXPORT_AS(name, body)                                                                           \
  static const kvsieve::ffi::Export export_##name(#name, [](PyObject*, PyObject* const* values, Py_ssize_t count) { \
    return kvsieve::ffi::run(body, {#name, {values, static_cast<std::size_t>(count)}});                             \
  });

// For a question with a few numbers as arguments. A call on tensors is declared through call.h.
#define KVSIEVE_FFI_EXPORT(name) KVSIEVE_FFI_EXPORT_AS(name, kvsieve::ffi::name)
