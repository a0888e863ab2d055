// prepare_mla: checks the arguments, then hands them to a back end.
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "kvsieve/prepare.h"
#include "prepare/mla/params.h"
#include "prepare/mla/store_checks.h"
#include "prepare/row_checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "prepare_mla";

RowValues check_tokens(const Argument& q_pe, const char* name, const Tensor& tensor, int width) {
  Argument values = q_pe.sibling(name, tensor).dtype({q_pe.tensor().dtype});
  values.shape_or_head({q_pe.size(0), width}, &q_pe).contiguous_from(tensor.rank - 1);
  return {static_cast<const char*>(tensor.data), values.stride(0) * values.element_bytes()};
}

MlaParams check_arguments(const Tensor& positions, const MlaInputs& inputs, const Tensor& out) {
  MlaParams params;
  Argument q_pe = Argument(kCall, "q_pe", inputs.q_pe).floats().shape({"rows", "heads", kRopeDim});
  params.dtype = inputs.q_pe.dtype;
  params.num_queries = count_heads(q_pe);
  params.num_heads = static_cast<int>(q_pe.size(1));
  params.q_pe = check_head_vectors(q_pe);
  Argument rotated =
      q_pe.sibling("out", out).dtype({params.dtype}).shape({q_pe.size(0), q_pe.size(1), kRopeDim}, &q_pe);
  params.out = check_head_vectors(rotated.disjoint_grid(kRopeDim));

  params.latent = params.rope = check_tokens(q_pe, "ckv", inputs.ckv, kLatentDim);
  params.has_kpe = inputs.kpe.given();
  if (params.has_kpe) {
    params.rope = check_tokens(q_pe, "kpe", inputs.kpe, kRopeDim);
  } else if (params.num_queries > 0) {
    params.rope.data += std::ptrdiff_t{kLatentDim - kRopeDim} * q_pe.element_bytes();
  }
  check_token_store(q_pe, positions, inputs, params);
  return params;
}

void check_tensors_apart(const Tensor& positions, const MlaInputs& inputs, const Tensor& out) {
  const Tensor none{};
  check_apart(kCall, {{"out", out}, {"cache", inputs.cache}, {"kpe_cache", inputs.kpe_cache}},
              {{"q_pe", is_same_view(out, inputs.q_pe) ? none : inputs.q_pe},
               {"ckv", inputs.ckv},
               {"kpe", inputs.kpe},
               {"positions", positions},
               {"block_table", inputs.block_table},
               {"q_indptr", inputs.q_indptr},
               {"table_rows", inputs.table_rows},
               {"slots", inputs.slots},
               {"norm.weight", inputs.norm_weight},
               {"table", inputs.table}});
}

}  // namespace

void prepare_mla(const Tensor& positions, const MlaInputs& inputs, const Tensor& out, const Context& context) {
  const MlaParams params = check_arguments(positions, inputs, out);
  check_tensors_apart(positions, inputs, out);
  const Backend backend = choose_backend(kCall, out.device);

  const CallScope scope(kCall, out.device, context);
  const bool checks_values = should_check_values(kCall, out.device, context);
  if (checks_values) check_store_values(Argument(kCall, "q_pe", inputs.q_pe), positions, inputs, params, context);
  if (params.num_queries == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::prepare_mla(params, context);
  }
  cpu::prepare_mla(kCall, params, context);
}

}  // namespace kvsieve
