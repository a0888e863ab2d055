// The functions that python/kvsieve/_topk_ops.py calls. Each reads its arguments in the order of that file.
#include <cstddef>
#include <cstdint>

#include "binding/ffi.h"
#include "binding/workspace.h"
#include "kvsieve/topk.h"

namespace kvsieve::ffi {
namespace {

TVMFFIAny topk(Arguments& arguments) {
  const SelectionInputs inputs{.scores = arguments.tensor(),
                               .lengths = arguments.tensor(),
                               .starts = arguments.tensor(),
                               .block_table = arguments.tensor(),
                               .page_size = arguments.integer(),
                               .table_rows = arguments.tensor(),
                               .table_starts = arguments.tensor(),
                               .offsets = arguments.tensor(),
                               .fill = arguments.integer() != 0};
  const std::int64_t k = arguments.integer();
  const SelectionOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_workspace(arguments, inputs.scores, "scores");
  kvsieve::topk(inputs, k, outputs, context);
  return none();
}

MinimaxInputs minimax_inputs(Arguments& arguments) {
  return {.score = arguments.tensor(), .seq_lens = arguments.tensor(), .block_size = arguments.integer()};
}

TVMFFIAny minimax_decode_topk(Arguments& arguments) {
  const MinimaxInputs inputs = minimax_inputs(arguments);
  const std::int64_t k = arguments.integer();
  const Tensor out = arguments.tensor();
  kvsieve::minimax_decode_topk(inputs, k, out, context_with_workspace(arguments, inputs.score, "score"));
  return none();
}

TVMFFIAny minimax_decode_topk_page_table(Arguments& arguments) {
  const MinimaxInputs inputs = minimax_inputs(arguments);
  const MinimaxPaging paging{arguments.tensor(), arguments.tensor(), arguments.integer()};
  const std::int64_t k = arguments.integer();
  const MinimaxPageOutputs outputs{arguments.tensor(), arguments.tensor()};
  kvsieve::minimax_decode_topk_page_table(inputs, paging, k, outputs,
                                          context_with_workspace(arguments, inputs.score, "score"));
  return none();
}

TVMFFIAny topk_workspace_bytes(Arguments& arguments) {
  const Device device = arguments.device();
  const std::int64_t num_rows = arguments.integer();
  const std::int64_t width = arguments.integer();
  const std::size_t bytes = kvsieve::topk_workspace_bytes(device, num_rows, width, arguments.integer());
  return to_any(static_cast<std::int64_t>(bytes));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(topk)
KVSIEVE_FFI_EXPORT(minimax_decode_topk)
KVSIEVE_FFI_EXPORT(minimax_decode_topk_page_table)
KVSIEVE_FFI_EXPORT(topk_workspace_bytes)
