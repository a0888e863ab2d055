// The CUDA runtime as the host layer uses it, declared without CUDA's headers. Defined only in builds with CUDA.
#pragma once

#include <cstddef>
#include <optional>

#include "kvsieve/route.h"

namespace kvsieve::gpu {

const CardFacts& card_facts(int device_index);

// Makes the device current on this thread. A context that the thread has on it, such as a green one, stays. Otherwise
// this returns the context that it replaced, which is null on a new thread.
std::optional<void*> enter_device(int device_index);
void return_to_context(void* context) noexcept;

bool is_capturing(void* stream);
void wait_for(void* stream);

// Waits for the stream's earlier work, then for the copy.
void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream);

}  // namespace kvsieve::gpu
