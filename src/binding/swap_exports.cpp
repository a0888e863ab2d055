// The declarations of the calls of hierarchical caches.
#include <cstdint>

#include "base/checks.h"
#include "binding/call.h"
#include "binding/ffi.h"
#include "kvsieve/limits.h"
#include "kvsieve/swap.h"

namespace kvsieve::ffi {
namespace {

SwapState swap_state(Call& call) {
  return {.held = call.integer_output("held"), .order = call.integer_output("order")};
}

void swap_in(Call& call) {
  const Tensor cache = call.output("cache");
  SwapInputs inputs{.host_cache = call.input("host_cache"),
                    .positions = call.indices("positions"),
                    .seq_lens = call.indices("seq_lens"),
                    .host_table = call.indices("host_table"),
                    .buffer_slots = call.indices("buffer_slots"),
                    .table_rows = call.optional_indices("table_rows"),
                    .num_rows = call.optional_indices("num_rows"),
                    .page_size = call.optional_integer("page_size")};
  const SwapState state = swap_state(call);
  const SwapOutputs outputs{.slots = call.integer_output("out"), .sources = call.integer_output("out_sources")};
  inputs.format = call.token_format();
  call.run(kvsieve::swap_in, cache, inputs, state, outputs);
}

void reset_swap_state(Call& call) {
  const SwapState state = swap_state(call);
  const Tensor table_rows = call.optional_indices("table_rows");
  call.run(kvsieve::reset_swap_state, state, table_rows, call.integer("resident"));
}

void copy_mla_tokens(Call& call) {
  const Tensor slots = call.indices("slots");  // first, since either cache may be in pinned memory
  const Tensor source_slots = call.indices("source_slots");
  const Tensor cache = call.output("cache");
  const Tensor source = call.input("source");
  const auto format = call.token_format();
  call.run(
      [&](const Context& context) { kvsieve::copy_mla_tokens(cache, source, slots, source_slots, context, format); });
}

void remap_slots(Call& call) {
  const Tensor slots = call.indices("slots");
  const Tensor mapping = call.indices("mapping");
  call.run(kvsieve::remap_slots, slots, mapping, call.integer_output("out"));
}

PyObject* check_swap_state_size(Arguments& arguments) {
  const char* const call = "new_swap_state";
  const int lines = check_range(call, "num_lines", arguments.integer(), 0, kMaxRows);
  check_range(call, "buffer_size", arguments.integer(), 1, kMaxBufferSize);
  check_range(call, "num_layers", arguments.optional_integer().value_or(1), 1, kMaxRows / (lines > 0 ? lines : 1));
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_CALL(swap_in)
KVSIEVE_FFI_CALL(reset_swap_state)
KVSIEVE_FFI_CALL(copy_mla_tokens)
KVSIEVE_FFI_CALL(remap_slots)
KVSIEVE_FFI_EXPORT(check_swap_state_size)
