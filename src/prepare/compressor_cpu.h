// Runs a compressor on the CPU.
#pragma once

#include <array>

#include "formats/quantise_cpu.h"
#include "prepare/compressor.h"
#include "prepare/faults.h"

namespace kvsieve::cpu {

// Before anything is written.
template <PoolShape kPooling>
void raise_state_faults(const char* call, const CompressorInputs& inputs) {
  for (int request = 0; request < inputs.batch.num_requests; ++request) {
    StateUse<kPooling>(inputs, request).fault(OneLane()).raise(call);
  }
}

// Calls store(key, values) for each PooledKey that exists, and brings the state up to date.
template <DType kType, PoolShape kPooling, class Store>
void compress(const CompressorInputs& inputs, const Context& context, const Store& store) {
  const KeyPaging& batch = inputs.batch;
  const auto run = [&]<TaskKind kKind>(int index) {
    using Task = CompressorTask<kType, kPooling, kKind>;
    Task task(inputs, index);
    task.locate([&](int row) { return request_of(batch, row); });
    const PoolShape pooling = task.pooling();
    if (task.key().exists) {
      std::array<typename Task::StepMoments, kMaxTokensPerKey / Task::kStep> moments;
      for (int step = 0; step < pooling.pooled_tokens(); step += Task::kStep)
        moments[step / Task::kStep] = task.measure(OneLane(), step);
      const auto moments_at = [&](int step) { return moments[step / Task::kStep]; };
      std::array<float, Task::kIsGiven ? kMaxGivenWidth : kPooling.width> pooled{};
      for (int channel = 0; channel < pooling.width; ++channel)
        pooled[channel] = task.pool(channel, task.load_bias(channel), moments_at);
      store(task.key(), pooled.data());
    }
    if constexpr (kKind != TaskKind::kInner) {
      for (int channel = 0; channel < pooling.width; ++channel) task.save(channel);
    }
  };
  store_in_parallel(num_compressor_tasks<kPooling>(inputs), context,
                    [&](int task) { with_task<kPooling>(batch, task, run); });
  for (int request = 0; request < batch.num_requests; ++request) StateUse<kPooling>(inputs, request).write_note();
}

}  // namespace kvsieve::cpu
