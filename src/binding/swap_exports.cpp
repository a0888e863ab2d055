// The functions that python/kvsieve/_swap_ops.py calls. Each reads its arguments in the order that they are passed
// there. A tensor on the call's device comes first: tvm-ffi takes the stream from the first one that is not plainly on
// the CPU, and DLPack has a device type of its own for pinned memory.
#include <cstdint>

#include "base/checks.h"
#include "binding/ffi.h"
#include "kvsieve/limits.h"
#include "kvsieve/swap.h"

namespace kvsieve::ffi {
namespace {

SwapState swap_state(Arguments& arguments) { return {.held = arguments.tensor(), .order = arguments.tensor()}; }

TVMFFIAny swap_in(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const SwapInputs inputs{.host_cache = arguments.tensor(),
                          .positions = arguments.tensor(),
                          .seq_lens = arguments.tensor(),
                          .host_table = arguments.tensor(),
                          .buffer_slots = arguments.tensor(),
                          .table_rows = arguments.tensor(),
                          .num_rows = arguments.tensor(),
                          .page_size = arguments.optional_integer()};
  const SwapState state = swap_state(arguments);
  const SwapOutputs outputs{.slots = arguments.tensor(), .sources = arguments.tensor()};
  kvsieve::swap_in(cache, inputs, state, outputs, arguments.context(cache.device));
  return none();
}

TVMFFIAny reset_swap_state(Arguments& arguments) {
  const SwapState state = swap_state(arguments);
  const Tensor table_rows = arguments.tensor();
  const std::int64_t resident = arguments.integer();
  kvsieve::reset_swap_state(state, table_rows, resident, arguments.context(state.held.device));
  return none();
}

TVMFFIAny copy_mla_tokens(Arguments& arguments) {
  const Tensor slots = arguments.tensor();
  const Tensor source_slots = arguments.tensor();
  const Tensor cache = arguments.tensor();
  const Tensor source = arguments.tensor();
  kvsieve::copy_mla_tokens(cache, source, slots, source_slots, arguments.context(slots.device));
  return none();
}

TVMFFIAny remap_slots(Arguments& arguments) {
  const Tensor slots = arguments.tensor();
  const Tensor mapping = arguments.tensor();
  const Tensor out = arguments.tensor();
  kvsieve::remap_slots(slots, mapping, out, arguments.context(slots.device));
  return none();
}

TVMFFIAny check_swap_state_size(Arguments& arguments) {
  const char* const call = "new_swap_state";
  const int lines = check_range(call, "num_lines", arguments.integer(), 0, kMaxRows);
  check_range(call, "buffer_size", arguments.integer(), 1, kMaxBufferSize);
  check_range(call, "num_layers", arguments.optional_integer().value_or(1), 1, kMaxRows / (lines > 0 ? lines : 1));
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(swap_in)
KVSIEVE_FFI_EXPORT(reset_swap_state)
KVSIEVE_FFI_EXPORT(copy_mla_tokens)
KVSIEVE_FFI_EXPORT(remap_slots)
KVSIEVE_FFI_EXPORT(check_swap_state_size)
