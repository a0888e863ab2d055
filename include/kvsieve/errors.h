// What a call throws for bad arguments, before it launches or writes anything. Python raises the same names.
// A failure of the CUDA runtime is a std::runtime_error.
#pragma once

#include <stdexcept>

namespace kvsieve {

// A wrong shape, stride, device, size or environment switch; with KVSIEVE_CHECK=1, also a wrong value in a tensor.
class ValueError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// A wrong dtype, or a required tensor that is left out.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace kvsieve
