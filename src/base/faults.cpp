#include "base/faults.h"

#include <atomic>
#include <string>

#include "base/checks.h"

namespace kvsieve {
namespace {

std::string describe(FaultKind kind, const std::string& value) {
  switch (kind) {
    case FaultKind::kPositionPastRope:
      return "position " + value + " is past the RoPE table, expected a longer table (a layer's max_positions)";
    case FaultKind::kPositionPastTable:
      return "position " + value + " is past its line of block_table, expected a page for every key that is stored";
    case FaultKind::kPositionsNotConsecutive:
      return "position " + value + " does not follow that of its request's row before, expected consecutive positions";
    case FaultKind::kLineOutsideState:
      return "its request has line " + value + " of the compressor's state, expected one of the state's lines";
    case FaultKind::kSharedStateLine:
      return "line " + value +
             " of the compressor's state is another request's too, expected a line for each; rows of one request need "
             "q_indptr";
    case FaultKind::kStateLacksTokens:
      return "the compressor's state does not hold the tokens before position " + value +
             ", expected a request to go on from its last call, to take back no more tokens than the state allows "
             "(max_rejected), or to resume four tokens before its prefix_lens";
    default:
      return "the buffer's token at position " + value +
             " differs from the one in host_cache, expected reset_swap_state before a line's new request, and every "
             "token but the newest in host_cache";
  }
}

std::string describe(std::uint64_t word) {
  const std::string value = std::to_string(static_cast<std::int32_t>(word));
  return "row " + std::to_string(word >> 32 & 0xFFFFFFF) + ": " + describe(static_cast<FaultKind>(word >> 60), value);
}

}  // namespace

void Fault::raise(const char* call) const {
  if (word_ != 0) fail(call, describe(word_));
}

void Fault::raise_from_earlier(const char* call) const {
  if (word_ == 0) return;
  const bool is_swap = static_cast<FaultKind>(word_ >> 60) == FaultKind::kStaleSwapLine;
  fail(call, "an earlier ", is_swap ? "swap_in" : "preparation call",
       " on a GPU gave a wrong result: ", describe(word_));
}

std::uint64_t& reported_fault() {
  static struct alignas(4096) {
    std::uint64_t word = 0;
  } page;
  return page.word;
}

bool has_reported_fault() { return std::atomic_ref(reported_fault()).load(std::memory_order_relaxed) != 0; }

// Only a word that holds a fault is cleared, since the exchange is not atomic to a GPU.
Fault take_reported_fault() { return Fault(has_reported_fault() ? std::atomic_ref(reported_fault()).exchange(0) : 0); }

void check_errors() { take_reported_fault().raise_from_earlier("check_errors"); }

}  // namespace kvsieve
