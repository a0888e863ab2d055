// gather_mla_tokens on sm_80 and later: a thread unpacks a piece of a token.
#include "cache/gather_tokens.h"
#include "cuda/launch.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kBlockTokens = 8;

template <class Format>
__global__ void gather_tokens_kernel(const __grid_constant__ GatherTokensParams params) {
  constexpr unsigned kPieces = GatherTokensParams::kPieces<Format>;
  const std::int64_t token = std::int64_t{blockIdx.x} * kBlockTokens + threadIdx.x / kPieces;
  wait_for_earlier_kernels();
  if (token < params.num_tokens) params.gather<Format>(static_cast<int>(token), threadIdx.x % kPieces);
}

}  // namespace

void gather_mla_tokens(const GatherTokensParams& params, const Context& context) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_tokens, kBlockTokens));
  TokenFormats::with(params.cache.format, [&]<PackedToken Format>(Format) {
    const LaunchShape shape{blocks, kBlockTokens * GatherTokensParams::kPieces<Format>};
    launch_dependent<gather_tokens_kernel<Format>>(current_device_facts(), shape, context.stream, params);
  });
}

}  // namespace kvsieve::gpu
