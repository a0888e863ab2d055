// The preparation calls: check the arguments, then hand them to a back end.
#include "kvsieve/prepare.h"

#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "prepare/arguments.h"
#include "prepare/check_values.h"

namespace kvsieve {
namespace {

void check_values(const PrepareCall& call, const PrepareParams& params, const Context& context) {
  if (call.keys == nullptr) return check_values(call.name, call.positions, params.rotation, nullptr, context);
  const KeyInputs& keys = *call.keys;
  const StoredRows stored{.rows = Argument(call.name, "keys", keys.keys),
                          .placement = placement_of(keys),
                          .batch = params.keys.batch,
                          .num_pages = params.keys.cache.num_pages,
                          .page_size = params.keys.cache.page_size(),
                          .compressor = keys.compressor ? &*keys.compressor : nullptr,
                          .tokens_per_key = params.tokens_per_key(params.options)};
  check_values(call.name, call.positions, params.rotation, &stored, context);
}

void run(const PrepareCall& call, const Context& context) {
  const PrepareParams params = check_arguments(call);
  const Device device = call.positions.device;
  const Backend backend = choose_backend(call.name, device);

  const CallScope scope(call.name, device, context);
  const bool checks_values = should_check_values(call.name, device, context);
  if (checks_values) check_values(call, params, context);
  if (params.queries.num_queries == 0 && (params.keys.batch.num_rows == 0 || !params.has_keys())) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) {
      gpu::prepare(params, context);
      if (checks_values) wait_and_raise_fault(call.name, context);
      return;
    }
  }
  cpu::prepare(call.name, params, context);
}

}  // namespace

void prepare_queries(const Tensor& positions, const Rotation& rotation, const QueryInputs& queries,
                     const PreparedQueries& out, const Context& context) {
  run({"prepare_queries", positions, rotation, &queries, &out}, context);
}

void prepare_keys(const Tensor& positions, const Rotation& rotation, const KeyInputs& keys, const Context& context) {
  run({"prepare_keys", positions, rotation, nullptr, nullptr, &keys}, context);
}

void prepare_step(const Tensor& positions, const Rotation& rotation, const QueryInputs& queries, const KeyInputs& keys,
                  const PreparedQueries& out, const Context& context) {
  run({"prepare_step", positions, rotation, &queries, &out, &keys}, context);
}

void scale_weights(const Tensor& weights, double weight_scale, const Tensor& q_scales, const Tensor& out,
                   const Context& context) {
  constexpr const char* kCall = "scale_weights";
  const ScaleWeightsParams params = check_scale_weights(kCall, weights, weight_scale, q_scales, out);
  check_apart(kCall, {{"out", out}}, {{"weights", weights}, {"q_scales", q_scales}});
  const Backend backend = choose_backend(kCall, weights.device);
  if (params.count == 0) return;

  const CallScope scope(kCall, weights.device, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::scale_weights(params, context);
  }
  cpu::scale_weights(params, context);
}

}  // namespace kvsieve
