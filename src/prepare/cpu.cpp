// The preparation calls on the CPU, where one lane holds a whole vector.
#include <array>

#include "formats/quantise_cpu.h"
#include "prepare/compressor.h"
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
  for (int row = 0; row < batch.num_rows; ++row) row_fault(params, row).raise(call);
  if (!params.keys.compresses()) return;
  for (int request = 0; request < batch.num_requests; ++request) StateUse(params, request).fault(kLane).raise(call);
}

template <class Task>
void store_pooled_key(const PrepareParams& params, const Task& task) {
  const CachePlace place = task.place();
  if (!place.exists()) return;
  std::array<float, kVectorDim> pooled{};
  for (int channel = 0; channel < kVectorDim; ++channel) {
    pooled[channel] = task.pool(channel, ChannelBias(params.keys.compressor, channel));
  }
  LaneVector<OneLane> vector = load_floats(kLane, pooled.data()).widened();
  Normaliser(kLane, params.keys).normalise(vector);
  Rotator rotator(kLane, params.rotation);
  rotator.load(task.rope_position());
  const float factor = rotator.rotate(vector);
  write_key(kLane, params.keys, vector, factor, place.values(), place.scale());
}

template <DType kType>
void prepare_keys(const PrepareParams& params, const Context& context) {
  const KeyPaging& batch = params.keys.batch;
  const auto find_request = [&](int row) { return request_of(batch, row); };
  if (!params.keys.compresses()) {
    store_in_parallel(batch.num_rows, context, [&](int row) { prepare_key<kType>(kLane, params, row, find_request); });
    return;
  }
  const auto compress = [&]<TaskKind kKind>(int index) {
    CompressorTask<kType, kKind> task(params, index);
    task.locate(find_request);
    store_pooled_key(params, task);
    if constexpr (kKind != TaskKind::kInner) {
      for (int channel = 0; channel < kVectorDim; ++channel) task.save(channel);
    }
  };
  store_in_parallel(num_compressor_tasks(batch), context, [&](int task) { with_task(batch, task, compress); });
  for (int request = 0; request < batch.num_requests; ++request) StateUse(params, request).write_note();
}

}  // namespace

void prepare(const char* call, const PrepareParams& params, const Context& context) {
  raise_faults(call, params);
  with_float_type(params.dtype, [&]<DType kType>() {
    store_in_parallel(params.queries.num_queries, context,
                      [&](int index) { prepare_query<kType>(kLane, params, index); });
    if (params.has_keys()) prepare_keys<kType>(params, context);
  });
}

void scale_weights(const ScaleWeightsParams& params, const Context& context) {
  store_in_parallel(params.count, context, [&](int index) { scale_weight(params, index); });
}

}  // namespace kvsieve::cpu
