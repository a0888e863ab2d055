#include "binding/ffi.h"

#include <new>
#include <stdexcept>
#include <vector>

#include "base/checks.h"
#include "binding/torch.h"

namespace kvsieve::ffi {
namespace {

std::vector<PyMethodDef>& exports() {
  static std::vector<PyMethodDef> functions;
  return functions;
}

// CPython's conversions return -1 for an error, and for -1.
template <class Number>
Number checked(Number value) {
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

}  // namespace

PyObject* Arguments::next() {
  if (values_.empty()) fail<TypeError>(call_, "too few arguments");
  PyObject* const value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

Tensor Arguments::tensor() {
  PyObject* const value = next();
  return value == Py_None ? Tensor{} : borrow_tensor(call_, value);
}

std::int64_t Arguments::integer() { return checked(PyLong_AsLongLong(next())); }
double Arguments::real() { return checked(PyFloat_AsDouble(next())); }
bool Arguments::flag() { return checked(PyObject_IsTrue(next())) != 0; }

std::optional<std::int64_t> Arguments::optional_integer() {
  PyObject* const value = next();
  if (value == Py_None) return std::nullopt;
  return checked(PyLong_AsLongLong(value));
}

std::optional<double> Arguments::optional_real() {
  PyObject* const value = next();
  if (value == Py_None) return std::nullopt;
  return checked(PyFloat_AsDouble(value));
}

std::string_view Arguments::text() {
  Py_ssize_t size = 0;
  const char* const bytes = PyUnicode_AsUTF8AndSize(next(), &size);
  if (bytes == nullptr) throw PythonError();
  return {bytes, static_cast<std::size_t>(size)};
}

std::optional<std::string_view> Arguments::optional_text() {
  if (values_.empty() || values_.front() != Py_None) return text();
  next();
  return std::nullopt;
}

Device Arguments::device() {
  const int index = static_cast<int>(integer());
  return index < 0 ? Device{} : Device{DeviceType::kCuda, index};
}

PyObject* none() { return Py_NewRef(Py_None); }
PyObject* to_python(std::int64_t value) { return PyLong_FromLongLong(value); }
PyObject* to_python(std::string_view text) {
  return PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size()));
}

PyObject* run(PyObject* (*body)(Arguments&), Arguments arguments) {
  try {
    return body(arguments);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const TypeError& error) {
    return PyErr_Format(PyExc_TypeError, "%s", error.what());
  } catch (const std::invalid_argument& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

Export::Export(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  const auto any_function = reinterpret_cast<void (*)()>(function);
  exports().push_back({name, reinterpret_cast<PyCFunction>(any_function), METH_FASTCALL, nullptr});
}

}  // namespace kvsieve::ffi

PyMODINIT_FUNC PyInit_libkvsieve_ffi() {
  static PyModuleDef module = [] {
    auto& functions = kvsieve::ffi::exports();
    functions.emplace_back();  // ends the list
    return PyModuleDef{PyModuleDef_HEAD_INIT, "libkvsieve_ffi", nullptr, -1, functions.data(), {}, {}, {}, {}};
  }();
  return kvsieve::ffi::connect_to_torch() ? PyModule_Create(&module) : nullptr;
}
