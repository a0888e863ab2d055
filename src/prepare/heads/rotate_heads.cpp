// rotate_heads: checks the arguments, then runs on the CPU or hands them to the GPU.
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/quantise_cpu.h"
#include "kvsieve/prepare.h"
#include "prepare/check_values.h"
#include "prepare/faults.h"
#include "prepare/heads/head.h"
#include "prepare/row_checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "rotate_heads";

HeadParams check_arguments(const Tensor& positions, const HeadInputs& inputs, const Tensor& out) {
  Argument heads = Argument(kCall, "heads", inputs.heads).floats().shape({"rows", "heads", kLatentDim});
  const int count = count_heads(heads);
  Argument rotated =
      heads.sibling("out", out).dtype({inputs.heads.dtype}).shape({heads.size(0), heads.size(1), kLatentDim}, &heads);
  const HeadParams params{
      .dtype = inputs.heads.dtype,
      .rotation = check_rotation(heads, positions, "table", {.table = inputs.table, .interleaved = true}),
      .batch = check_rows(heads, inputs.q_indptr),
      .count = count,
      .num_heads = static_cast<int>(heads.size(1)),
      .heads = check_head_vectors(heads),
      .out = check_head_vectors(rotated.disjoint_grid(kLatentDim)),
      .inverse = inputs.inverse,
      .eps = inputs.eps ? check_eps(kCall, *inputs.eps, "eps") : 0};
  const Tensor none{};
  check_apart(kCall, {{"out", out}},
              {{"heads", is_same_view(out, inputs.heads) ? none : inputs.heads},
               {"positions", positions},
               {"table", inputs.table},
               {"q_indptr", inputs.q_indptr}});
  return params;
}

void run_on_cpu(const HeadParams& params, const Context& context) {
  for (int row = 0; row < params.batch.num_rows; ++row) row_fault(params.rotation, params.batch, 0, row).raise(kCall);
  with_float_type(params.dtype, [&]<DType kType>() {
    cpu::store_in_parallel(params.count, context, [&](int index) {
      params.only_turns() ? rotate_head<kType, true>(OneLane(), params, index)
                          : rotate_head<kType, false>(OneLane(), params, index);
    });
  });
}

}  // namespace

void rotate_heads(const Tensor& positions, const HeadInputs& inputs, const Tensor& out, const Context& context) {
  const HeadParams params = check_arguments(positions, inputs, out);
  const Backend backend = choose_backend(kCall, out.device);
  const CallScope scope(kCall, out.device, context);
  if (should_check_values(kCall, out.device, context))
    check_values(kCall, positions, params.rotation, nullptr, context);
  if (params.count == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::rotate_heads(params, context);
  }
  run_on_cpu(params, context);
}

}  // namespace kvsieve
