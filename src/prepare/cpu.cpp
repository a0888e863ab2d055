// The preparation calls on the CPU, where one lane holds a whole vector.
#include "formats/quantise_cpu.h"
#include "prepare/compressor_cpu.h"
#include "prepare/faults.h"
#include "prepare/keys.h"
#include "prepare/params.h"
#include "prepare/queries.h"

namespace kvsieve::cpu {
namespace {

constexpr OneLane kLane;

// Before anything is written.
void raise_faults(const char* call, const PrepareParams& params) {
  const KeyPaging& batch = params.keys.batch;
  for (int row = 0; row < batch.num_rows; ++row) row_fault(params, params.options, row).raise(call);
  if (params.options.pools) return raise_state_faults<kGivenPooling>(call, params.compressor_inputs());
  if (params.keys.compresses()) raise_state_faults<kIndexerPooling>(call, params.compressor_inputs());
}

void store_pooled_key(const PrepareParams& params, const PooledKey& key, const float* pooled) {
  const CachePlace place(params.keys, params.options, true, key.table_line, key.index);
  if (!place.exists()) return;
  Rotator rotator(kLane, params.rotation, params.options.lacks_rope);
  rotator.load(key.rope_position);
  transform_pooled(kLane, params.keys, params.options, Normaliser(kLane, params.keys.norm, params.options), rotator,
                   pooled)
      .write(place.values(), place.scale());
}

template <DType kType>
void prepare_keys(const PrepareParams& params, const Context& context) {
  if (params.keys.compresses()) {
    const auto store = [&](const PooledKey& key, const float* pooled) { store_pooled_key(params, key, pooled); };
    if (params.options.pools) return compress<kType, kGivenPooling>(params.compressor_inputs(), context, store);
    return compress<kType, kIndexerPooling>(params.compressor_inputs(), context, store);
  }
  const KeyPaging& batch = params.keys.batch;
  const auto find_request = [&](int row) { return request_of(batch, row); };
  store_in_parallel(batch.num_rows, context,
                    [&](int row) { prepare_key<kType>(kLane, params, params.options, row, find_request); });
}

}  // namespace

void prepare(const char* call, const PrepareParams& params, const Context& context) {
  raise_faults(call, params);
  with_float_type(params.dtype, [&]<DType kType>() {
    store_in_parallel(params.queries.num_queries, context,
                      [&](int index) { prepare_query<kType>(kLane, params, params.options, index); });
    if (params.has_keys()) prepare_keys<kType>(params, context);
  });
}

void scale_weights(const ScaleWeightsParams& params, const Context& context) {
  store_in_parallel(params.count, context, [&](int index) { scale_weight(params, index); });
}

}  // namespace kvsieve::cpu
