// The preparation calls on the CPU, where one lane holds a whole vector.
#include <array>

#include "prepare/fused/compressor.h"
#include "prepare/fused/keys.h"
#include "prepare/fused/params.h"
#include "prepare/fused/queries.h"
#include "prepare/quantise_cpu.h"

namespace kvsieve::cpu {
namespace {

constexpr OneLane kLane;

auto request_finder(const KeyPaging& batch) {
  PagedParams paged;
  paged.num_requests = batch.num_requests;
  paged.q_indptr = batch.q_indptr.array();
  return [paged](int row) { return paged.request(row); };
}

template <class Task>
void store_pooled_key(const PrepareParams& params, const Task& task) {
  const CachePlace place = task.place();
  if (!place.exists()) return;
  std::array<float, kHeadDim> pooled{};
  for (int channel = 0; channel < kHeadDim; ++channel) {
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
  const auto find_request = request_finder(batch);
  if (!params.keys.compresses()) {
    store_in_parallel(batch.num_rows, context, [&](int row) { prepare_key<kType>(kLane, params, row, find_request); });
    return;
  }
  const auto compress = [&]<TaskKind kKind>(int index) {
    CompressorTask<kType, kKind> task(params, index);
    task.locate(find_request);
    store_pooled_key(params, task);
    if constexpr (kKind != TaskKind::kInner) {
      for (int channel = 0; channel < kHeadDim; ++channel) task.save(channel);
    }
  };
  store_in_parallel(num_compressor_tasks(batch), context, [&](int task) { with_task(batch, task, compress); });
}

}  // namespace

void prepare(const PrepareParams& params, const Context& context) {
  with_float_type(params.dtype, [&]<DType kType>() {
    store_in_parallel(params.queries.num_queries, context,
                      [&](int index) { prepare_query<kType>(kLane, params, index); });
    if (params.keys.batch.num_requests > 0) prepare_keys<kType>(params, context);
  });
}

void scale_weights(const ScaleWeightsParams& params, const Context& context) {
  store_in_parallel(params.count, context, [&](int index) { scale_weight(params, index); });
}

}  // namespace kvsieve::cpu
