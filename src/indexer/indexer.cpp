// The indexer's calls: check the arguments, then hand them to a back end.
#include "kvsieve/indexer.h"

#include "common/checks.h"
#include "common/cuda_calls.h"
#include "common/device.h"
#include "common/value_checks.h"
#include "indexer/arguments.h"
#include "indexer/backends.h"

namespace kvsieve {
namespace {

constexpr const char* kTopk = "index_topk";
constexpr const char* kScores = "index_scores";
constexpr int kWorkspaceAlignment = 16;

int check_k(std::int64_t k) { return check_range(kTopk, "k", k, 1, kMaxK); }

std::size_t workspace_bytes(Backend backend, Device device, int k) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::index_topk_workspace_bytes(k, gpu::num_sms(device.index));
  }
  return 0;
}

void check_workspace(const Context& context, std::size_t needed_bytes, int k) {
  if (needed_bytes == 0) return;
  const std::size_t bytes = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (bytes < needed_bytes) {
    fail(kTopk, "workspace has ", bytes, " bytes, expected at least ", needed_bytes, " for k = ", k);
  }
  const Tensor memory = contiguous(context.workspace, DType::kUInt8, {static_cast<std::int64_t>(bytes)});
  Argument(kTopk, "workspace", memory).aligned(kWorkspaceAlignment, 0);
}

}  // namespace

std::size_t index_topk_workspace_bytes(Device device, std::int64_t k) {
  return workspace_bytes(choose_backend(kTopk, device), device, check_k(k));
}

void index_topk(const IndexerInputs& inputs, std::int64_t k, const TopkOutputs& outputs, const Context& context) {
  const IndexerParams params = check_inputs(kTopk, inputs);
  const TopkParams topk = check_topk_outputs(kTopk, inputs, check_k(k), outputs);
  const Device device = inputs.q.device;
  const Backend backend = choose_backend(kTopk, device);
  check_workspace(context, workspace_bytes(backend, device, topk.k), topk.k);

  const DeviceGuard guard(device);
  if (should_check_values(kTopk, device, context)) check_values(kTopk, inputs, params, context);
  if (params.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper) return hopper::index_topk(params, topk, context);
    if (backend == Backend::kPortable) return portable::index_topk(params, topk, context);
  }
  cpu::index_topk(params, topk, context);
}

void index_scores(const IndexerInputs& inputs, const Tensor& out, bool clean, const Context& context) {
  IndexerParams params = check_inputs(kScores, inputs);
  const ScoresParams scores = check_scores_output(kScores, inputs, out, clean, params);
  const Device device = inputs.q.device;
  const Backend backend = choose_backend(kScores, device);

  const DeviceGuard guard(device);
  if (should_check_values(kScores, device, context)) check_values(kScores, inputs, params, context);
  if (params.num_rows == 0 || scores.width == 0) return;
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper) return hopper::index_scores(params, scores, context);
    if (backend == Backend::kPortable) return portable::index_scores(params, scores, context);
  }
  cpu::index_scores(params, scores, context);
}

}  // namespace kvsieve
