// KVSIEVE_CHECK=1: the means to look at a call's indices on the host before it runs.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// True under KVSIEVE_CHECK=1, except on a stream that is being captured, which cannot be waited for.
bool should_check_values(const char* call, Device device, const Context& context);

// Waits for a CUDA stream, and throws if a kernel has reported a fault.
void wait_and_raise_fault(const char* call, const Context& context);

// Makes tensors readable on the host for as long as it lives.
class HostMirror {
 public:
  explicit HostMirror(const Context& context) : stream_(context.stream) {}

  // The host's stand-in for tensor.data, to be read with the same strides. Waits for the stream if it has to copy.
  const void* data(const Tensor& tensor);

 private:
  void* stream_;
  std::deque<std::vector<std::int64_t>> copies_;
};

}  // namespace kvsieve
