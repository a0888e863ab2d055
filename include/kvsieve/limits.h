// The sizes that calls accept.
#pragma once

#include <cstdint>
#include <limits>

namespace kvsieve {

inline constexpr int kMaxHeads = 128;
inline constexpr int kMaxPageSize = 256;
inline constexpr int kMaxBlockSize = 1 << 16;  // the keys in one of MiniMax's blocks
inline constexpr int kMaxK = 8192;
inline constexpr int kMaxRowLength = 1 << 24;  // longer lengths are clamped
inline constexpr int kMaxRows = std::numeric_limits<std::int32_t>::max();
inline constexpr int kMaxSlots = std::numeric_limits<std::int32_t>::max();

inline constexpr int kMaxCandidates = 4096;   // blocks for each row
inline constexpr int kMaxCandidateSize = 64;  // the keys in one of them

inline constexpr int kPrefixWindow = 512;  // only requests in the same run of so many share their reads

// Attention. A key's latent values are also its value vector.
inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr int kMaxQueries = 1 << 28;  // rows times heads
inline constexpr int kMaxRequests = 1 << 24;
inline constexpr int kMaxStates = 1 << 16;    // of merge_states
inline constexpr int kMaxMergeDim = 1 << 16;  // the values in one of its vectors

}  // namespace kvsieve
