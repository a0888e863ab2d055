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

// Some faults lie in values that only the GPU reads, such as a position past the RoPE table. The next call on a GPU
// that is not being captured throws ValueError for them, once, and so does this. It waits for no stream, so it knows of
// the kernels that have run so far. A program that only replays graphs should call it once a step.
void check_errors();

}  // namespace kvsieve
