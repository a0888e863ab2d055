// Runs a compressor on the CPU.
#pragma once

#include <array>

#include "formats/quantise_cpu.h"
#include "prepare/compressor.h"
#include "prepare/faults.h"

namespace kvsieve::cpu {

// Before anything is written.
template <Pooling kPooling>
void raise_state_faults(const char* call, const CompressorInputs& inputs) {
  for (int request = 0; request < inputs.batch.num_requests; ++request) {
    StateUse<kPooling>(inputs, request).fault(OneLane()).raise(call);
  }
}

// Calls store(key, values) for each PooledKey that exists, and brings the state up to date.
template <DType kType, Pooling kPooling, class Store>
void compress(const CompressorInputs& inputs, const Context& context, const Store& store) {
  const KeyPaging& batch = inputs.batch;
  const auto run = [&]<TaskKind kKind>(int index) {
    CompressorTask<kType, kPooling, kKind> task(inputs, index);
    task.locate([&](int row) { return request_of(batch, row); });
    if (task.key().exists) {
      std::array<float, kPooling.width> pooled{};
      for (int channel = 0; channel < kPooling.width; ++channel)
        pooled[channel] = task.pool(channel, task.load_bias(channel));
      store(task.key(), pooled.data());
    }
    if constexpr (kKind != TaskKind::kInner) {
      for (int channel = 0; channel < kPooling.width; ++channel) task.save(channel);
    }
  };
  store_in_parallel(num_compressor_tasks<kPooling>(batch), context,
                    [&](int task) { with_task<kPooling>(batch, task, run); });
  for (int request = 0; request < batch.num_requests; ++request) StateUse<kPooling>(inputs, request).write_note();
}

}  // namespace kvsieve::cpu
