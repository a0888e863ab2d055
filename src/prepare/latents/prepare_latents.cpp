// prepare_latents: checks the arguments, then hands them to a back end.
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/token_checks.h"
#include "kvsieve/prepare.h"
#include "prepare/latents/latent.h"
#include "prepare/mla/store_checks.h"
#include "prepare/row_checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "prepare_latents";

// The arguments that it shares with prepare_mla.
MlaInputs store_inputs(const LatentInputs& inputs) {
  return {.cache = inputs.cache,
          .block_table = inputs.block_table,
          .q_indptr = inputs.q_indptr,
          .table_rows = inputs.table_rows,
          .slots = inputs.slots,
          .norm_weight = inputs.norm_weight,
          .eps = inputs.eps,
          .table = inputs.table,
          .format = inputs.format};
}

int check_ratio(const LatentInputs& inputs) {
  const std::int64_t ratio = inputs.tokens_per_key;
  if (!with_latent_ratio(ratio, []<int>() {})) fail(kCall, "tokens_per_key is ", ratio, ", expected 1, 2, 4 or 128");
  if (inputs.compressor && ratio == 1) fail(kCall, "got a compressor, expected none since tokens_per_key is 1");
  if (!inputs.compressor && ratio > 1)
    fail<TypeError>(kCall, "compressor is missing, expected one since tokens_per_key is ", ratio);
  return static_cast<int>(ratio);
}

LatentParams check_arguments(const Tensor& positions, const LatentInputs& inputs, const Tensor& out) {
  LatentParams params;
  params.ratio = check_ratio(inputs);
  const PoolShape pooling = latent_pooling(params.ratio);
  Argument tokens = Argument(kCall, "tokens", inputs.tokens).floats();
  tokens.shape({"rows", inputs.compressor ? pooling.token_values() : kLatentDim}).contiguous_from(1);
  const int rows = tokens.count(0, kMaxQueries, "rows");
  params.dtype = inputs.tokens.dtype;
  params.latent = {static_cast<const char*>(inputs.tokens.data), step_bytes(tokens, 0)};
  params.v41_rounding = inputs.v41_rounding;

  const Argument cache = tokens.sibling("cache", inputs.cache);
  const std::optional<TokenFormat> format = token_format_of(cache, {inputs.format});
  if (format && TokenFormats::is(*format, []<class Format>(Format) { return Format::kIsPacked && Format::kHasRope; })) {
    cache.fail_shape("tokens of ", kLatentDim, " values, such as DeepSeek-V4's");
  }
  check_token_store(tokens, positions, store_inputs(inputs), params);
  if (inputs.compressor) params.compressor = check_compressor(tokens, *inputs.compressor, pooling, params.batch);
  if (out.given()) {
    tokens.sibling("out", out).floats().shape({rows, kLatentDim}).contiguous_from(0);
    params.out = static_cast<char*>(out.data);
    params.out_dtype = out.dtype;
  }
  return params;
}

void check_tensors_apart(const Tensor& positions, const LatentInputs& inputs, const Tensor& out) {
  static const Compressor kNoCompressor;
  const Compressor& compressor = inputs.compressor ? *inputs.compressor : kNoCompressor;
  check_apart(kCall, {{"out", out}, {"cache", inputs.cache}, {"state", compressor.state}},
              {{"tokens", inputs.tokens},
               {"positions", positions},
               {"block_table", inputs.block_table},
               {"q_indptr", inputs.q_indptr},
               {"table_rows", inputs.table_rows},
               {"slots", inputs.slots},
               {"norm.weight", inputs.norm_weight},
               {"table", inputs.table},
               {"position_bias", compressor.position_bias},
               {"state_rows", compressor.state_rows},
               {"prefix_lens", compressor.prefix_lens}});
}

}  // namespace

void prepare_latents(const Tensor& positions, const LatentInputs& inputs, const Tensor& out, const Context& context) {
  const LatentParams params = check_arguments(positions, inputs, out);
  check_tensors_apart(positions, inputs, out);
  const Backend backend = choose_backend(kCall, positions.device);

  const CallScope scope(kCall, positions.device, context);
  const bool checks_values = should_check_values(kCall, positions.device, context);
  if (checks_values) {
    check_store_values(Argument(kCall, "tokens", inputs.tokens), positions, store_inputs(inputs), params, context,
                       inputs.compressor ? &*inputs.compressor : nullptr, params.ratio);
  }
  if (params.batch.num_rows == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) {
      gpu::prepare_latents(params, context);
      if (checks_values) wait_and_raise_fault(kCall, context);
      return;
    }
  }
  cpu::prepare_latents(kCall, params, context);
}

}  // namespace kvsieve
