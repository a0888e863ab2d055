// gather_mla_tokens on sm_80 and later: a thread unpacks a piece of a token.
#include "cache/gather_tokens.h"
#include "cuda/launch.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kBlockTokens = 8;

__global__ void gather_tokens_kernel(const __grid_constant__ GatherTokensParams params, Divisor token_pieces) {
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t token = std::int64_t{blockIdx.x} * kBlockTokens + token_pieces.quotient(thread);
  wait_for_earlier_kernels();
  if (token < params.num_tokens) params.gather(static_cast<int>(token), token_pieces.remainder(thread));
}

}  // namespace

void gather_mla_tokens(const GatherTokensParams& params, const Context& context) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_tokens, kBlockTokens));
  launch_dependent<gather_tokens_kernel>(current_device_facts(), {blocks, kBlockTokens * params.token_pieces},
                                         context.stream, params, Divisor(params.token_pieces));
}

}  // namespace kvsieve::gpu
