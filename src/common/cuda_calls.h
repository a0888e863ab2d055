// The CUDA runtime as the host layer uses it, declared without CUDA's headers. Defined only in builds with CUDA.
#pragma once

#include <cstddef>

namespace kvsieve::gpu {

int compute_capability(int device_index);
int num_sms(int device_index);

// Makes the device current on this thread, and returns the one that was.
int enter_device(int device_index);
void return_to_device(int device_index) noexcept;

bool is_capturing(void* stream);

// Waits for the stream's earlier work, then for the copy.
void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream);

}  // namespace kvsieve::gpu
