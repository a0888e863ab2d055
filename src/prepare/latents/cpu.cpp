// prepare_latents on the CPU, where one lane holds a whole latent.
#include "formats/quantise_cpu.h"
#include "prepare/compressor_cpu.h"
#include "prepare/latents/latent.h"

namespace kvsieve::cpu {
namespace {

template <DType kType, int kRatio>
void run(const char* call, const LatentParams& params, const Context& context) {
  const OneLane lane;
  if constexpr (kRatio > 1) {
    constexpr PoolShape kPooling = latent_pooling(kRatio);
    raise_state_faults<kPooling>(call, params.compressor_inputs());
    compress<kType, kPooling>(params.compressor_inputs(), context, [&](const PooledKey& key, const float* pooled) {
      LatentWriter<OneLane>(lane, params, key).write<DType::kFloat32>(pooled);
    });
    if (params.out == nullptr) return;
  }
  const auto find_request = [&](int row) { return request_of(params.batch, row); };
  store_in_parallel(params.batch.num_rows, context,
                    [&](int row) { prepare_latent_row<kType, kRatio>(lane, params, row, find_request); });
}

}  // namespace

void prepare_latents(const char* call, const LatentParams& params, const Context& context) {
  for (int row = 0; row < params.batch.num_rows; ++row) params.fault(row).raise(call);
  with_float_type(params.dtype, [&]<DType kType>() {
    with_latent_ratio(params.ratio, [&]<int kRatio>() { run<kType, kRatio>(call, params, context); });
  });
}

}  // namespace kvsieve::cpu
