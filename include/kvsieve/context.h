// Where a call runs, and the scratch memory that it may use.
#pragma once

#include <cstddef>

namespace kvsieve {

struct Context {
  // CUDA: the cudaStream_t to launch on.
  void* stream = nullptr;
  // CUDA: device memory, aligned to 16 bytes, that no other call in flight uses.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  // By default the workspace may hold anything, and a tiny kernel clears its counters. Setting this saves that kernel.
  // It promises that the workspace was zeroed once and has only been used by kvsieve since: every call leaves it clean.
  bool workspace_is_clean = false;
  // CPU: the most threads to use; 0 means one for each core.
  int num_threads = 0;
  // CUDA: the most SMs that the indexer, top-k on long rows and attention may occupy; 0 means all. It changes no pick,
  // and no workspace's size.
  int max_sms = 0;
};

}  // namespace kvsieve
