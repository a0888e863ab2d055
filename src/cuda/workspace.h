// The layout of every workspace: the zeros, and then a call's own parts, each placed after the one before.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"

namespace kvsieve::gpu {

// The most blocks that meet at the counters, and so the most pieces in a row.
inline constexpr int kMaxBlocks = 192;

// One block for each SM.
inline int max_blocks(int num_sms) { return lesser(num_sms, kMaxBlocks); }

struct WorkspacePart {
  int offset = 0;
  int bytes = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr int end() const { return offset + bytes; }

  // The part after this one. Its alignment counts from the workspace's start.
  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr WorkspacePart then(std::size_t next_bytes, int alignment = 1) const {
    return {round_up(end(), alignment), static_cast<int>(next_bytes)};
  }

  template <class T = std::byte>
  [[nodiscard]] KVSIEVE_HOST_DEVICE T* in(void* workspace) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset);
  }
};

// These three must be zero before a launch, and are zero again after it. The parts after them may hold anything.
KVSIEVE_HOST_DEVICE constexpr WorkspacePart counters_part() { return {0, kMaxBlocks * sizeof(std::uint32_t)}; }
KVSIEVE_HOST_DEVICE constexpr WorkspacePart roll_call_part() { return counters_part().then(128); }

inline constexpr int kRowBinsBytes = 8704;
KVSIEVE_HOST_DEVICE constexpr WorkspacePart row_bins_part(int rows = kMaxBlocks) {
  return roll_call_part().then(std::size_t{kRowBinsBytes} * rows);
}

KVSIEVE_HOST_DEVICE constexpr WorkspacePart zeros_part() { return {0, row_bins_part().end()}; }

}  // namespace kvsieve::gpu
