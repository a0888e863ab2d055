// store_mla_tokens: checks the arguments, then hands them to a back end.
#include "base/checks.h"
#include "base/overlap.h"
#include "cache/backends.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/token_checks.h"
#include "kvsieve/limits.h"
#include "kvsieve/mla_cache.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "store_mla_tokens";

TokenValues check_vectors(Argument& values, Size tokens, int width, const Argument* source = nullptr) {
  values.shape_or_head({tokens, width}, source);
  return {values.tensor().data, values.stride(0), values.stride(values.tensor().rank - 1)};
}

StoreTokensParams check_arguments(const Tensor& cache, const Tensor& ckv, const Tensor& kpe, const Tensor& slots,
                                  std::optional<MlaCacheFormat> told) {
  StoreTokensParams params;
  Argument pool(kCall, "cache", cache);
  params.cache = check_packed_cache(pool, {told});
  pool.disjoint_grid(pool.size(cache.rank - 1));

  const TokenFormat format = params.cache.format;
  Argument latent = pool.sibling("ckv", ckv).floats();
  params.latent = check_vectors(latent, "n", latent_values(format));
  params.num_tokens = latent.count(0, kMaxRows, "tokens");
  params.dtype = ckv.dtype;

  check_rope_matches(pool, format, "kpe", kpe);
  if (kpe.given())
    params.rope =
        check_vectors(pool.sibling("kpe", kpe).dtype({ckv.dtype}), latent.size(0), rope_values(format), &latent);
  params.slots = pool.sibling("slots", slots).indices().shape_or_column({latent.size(0)}, &latent).index_array();
  return params;
}

}  // namespace

void store_mla_tokens(const Tensor& cache, const Tensor& ckv, const Tensor& kpe, const Tensor& slots,
                      ScaleRounding rounding, const Context& context, std::optional<MlaCacheFormat> format) {
  StoreTokensParams params = check_arguments(cache, ckv, kpe, slots, format);
  params.rounding = rounding;
  check_apart(kCall, {{"cache", cache}}, {{"ckv", ckv}, {"kpe", kpe}, {"slots", slots}});
  const Backend backend = choose_backend(kCall, cache.device);

  const CallScope scope(kCall, cache.device, context);
  if (should_check_values(kCall, cache.device, context)) {
    check_slots(kCall, slots, params.cache.num_slots, context);
  }
  if (params.num_tokens == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::store_mla_tokens(params, context);
  }
  cpu::store_mla_tokens(params, context);
}

}  // namespace kvsieve
