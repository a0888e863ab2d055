// The calls that select from given scores: check the arguments, then hand them to a back end.
#include "kvsieve/topk.h"

#include "base/call_checks.h"
#include "base/checks.h"
#include "base/overlap.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "topk/arguments.h"
#include "topk/backends.h"

namespace kvsieve {
namespace {

std::size_t workspace_bytes(Backend backend, Device device, int num_rows, int width, int k) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu && num_rows > 0) {
      return gpu::topk_workspace_bytes(num_rows, width, k, gpu::card_facts(device.index).num_sms);
    }
  }
  return 0;
}

// check_tensors_apart takes the workspace, and `inputs` are for check_values.
template <class CheckApart, class... Inputs>
void run(const char* call, const SelectionParams& params, Device device, const Context& context,
         const CheckApart& check_tensors_apart, const Inputs&... inputs) {
  const Backend backend = choose_backend(call, device);
  // Without a workspace no row is split.
  const std::size_t needed_bytes =
      context.workspace_bytes > 0 ? workspace_bytes(backend, device, params.num_rows, params.width, params.k) : 0;
  check_tensors_apart(check_workspace(call, context, needed_bytes, params.k));

  const CallScope scope(call, device, context);
  if (should_check_values(call, device, context)) check_values(call, inputs..., params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::topk(params, context);
  }
  cpu::topk(params, context);
}

}  // namespace

std::size_t topk_workspace_bytes(Device device, std::int64_t num_rows, std::int64_t width, std::int64_t k) {
  const char* const call = "topk";
  return workspace_bytes(choose_backend(call, device), device, check_range(call, "num_rows", num_rows, 0, kMaxRows),
                         check_range(call, "width", width, 0, kMaxSlots), check_range(call, "k", k, 1, kMaxK));
}

void topk(const SelectionInputs& inputs, std::int64_t k, const SelectionOutputs& outputs, const Context& context) {
  const char* const call = "topk";
  const auto apart = [&](const Tensor& workspace) {
    check_apart(call, {{"out", outputs.out}, {"out_positions", outputs.out_positions}, {"workspace", workspace}},
                {{"scores", inputs.scores},
                 {"lengths", inputs.lengths},
                 {"starts", inputs.starts},
                 {"block_table", inputs.block_table},
                 {"table_rows", inputs.table_rows},
                 {"table_starts", inputs.table_starts},
                 {"offsets", inputs.offsets}});
  };
  run(call, check_selection(call, inputs, k, outputs), inputs.scores.device, context, apart, inputs);
}

void minimax_decode_topk(const MinimaxInputs& inputs, std::int64_t topk, const Tensor& out, const Context& context) {
  const char* const call = "minimax_decode_topk";
  const auto apart = [&](const Tensor& workspace) {
    check_apart(call, {{"out", out}, {"workspace", workspace}},
                {{"score", inputs.score}, {"seq_lens", inputs.seq_lens}});
  };
  run(call, check_minimax(call, inputs, topk, out), inputs.score.device, context, apart, inputs, MinimaxPaging{});
}

void minimax_decode_topk_page_table(const MinimaxInputs& inputs, const MinimaxPaging& paging, std::int64_t topk,
                                    const MinimaxPageOutputs& outputs, const Context& context) {
  const char* const call = "minimax_decode_topk_page_table";
  const auto apart = [&](const Tensor& workspace) {
    check_apart(call,
                {{"page_table", outputs.page_table}, {"key_counts", outputs.key_counts}, {"workspace", workspace}},
                {{"score", inputs.score},
                 {"seq_lens", inputs.seq_lens},
                 {"req_to_token", paging.req_to_token},
                 {"slot_ids", paging.slot_ids}});
  };
  run(call, check_minimax(call, inputs, paging, topk, outputs), inputs.score.device, context, apart, inputs, paging);
}

}  // namespace kvsieve
