// gather_mla_tokens: checks the arguments, and does the work on the CPU.
#include "cache/gather_tokens.h"

#include "base/overlap.h"
#include "cuda/device.h"
#include "formats/quantise_cpu.h"
#include "formats/token_checks.h"
#include "kvsieve/mla_cache.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "gather_mla_tokens";

GatherTokensParams check_arguments(const Tensor& cache, const Tensor& slots, const Tensor& out,
                                   std::optional<MlaCacheFormat> format) {
  GatherTokensParams params;
  Argument pool(kCall, "cache", cache);
  params.cache = check_packed_cache(pool, {format});
  const Argument list = pool.sibling("slots", slots).indices().shape_or_column({"n"});
  params.slots = list.index_array();
  params.num_tokens = list.count(0, kMaxRows, "slots");

  const int width = TokenFormats::get(params.cache.format, []<class Format>(Format) { return Format::kValues; });
  Argument tokens = pool.sibling("out", out).dtype({DType::kBFloat16}).shape({list.size(0), width}, &list);
  tokens.contiguous_from(1).disjoint("tokens", width);
  if (tokens.on_cuda()) tokens.aligned(kCudaVectorAlignment, 1);
  params.out = static_cast<std::uint16_t*>(out.data);
  params.out_stride = tokens.stride(0);
  return params;
}

}  // namespace

void gather_mla_tokens(const Tensor& cache, const Tensor& slots, const Tensor& out, const Context& context,
                       std::optional<MlaCacheFormat> format) {
  const GatherTokensParams params = check_arguments(cache, slots, out, format);
  check_apart(kCall, {{"out", out}}, {{"cache", cache}, {"slots", slots}});
  const Backend backend = choose_backend(kCall, cache.device);

  const CallScope scope(kCall, cache.device, context);
  if (should_check_values(kCall, cache.device, context)) {
    check_slots(kCall, slots, params.cache.num_slots, context);
  }
  if (params.num_tokens == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::gather_mla_tokens(params, context);
  }
  TokenFormats::with(params.cache.format, [&]<PackedToken Format>(Format) {
    cpu::store_in_parallel(params.num_tokens, context, [&](int token) {
      for (int piece = 0; piece < GatherTokensParams::kPieces<Format>; ++piece) params.gather<Format>(token, piece);
    });
  });
}

}  // namespace kvsieve
