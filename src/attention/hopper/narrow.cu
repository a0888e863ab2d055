// The narrow attention kernel, with three crews on each SM and the copy engine to load for them.
#include "attention/hopper/kernels.h"
#include "attention/narrow/kernel.cuh"

namespace kvsieve::hopper {
namespace {

template <int kCrewsInBlock>
struct Shape {
  static constexpr int kCrews = kCrewsInBlock;
  static constexpr int kGroups = kNarrowQueries / narrow::kGroupQueries;
  static constexpr int kBlocksPerSm = 3 / kCrews;
  static constexpr int kSmBytes = 228 * 1024;
  static constexpr int kMaxRounds = 1;
  static constexpr bool kInBulk = true;
};

}  // namespace

void attend_narrow(const AttentionParams& params, const Context& context) { narrow::run<Shape<3>>(params, context); }

// With a row each, the crews go on loading while one of them starts or ends.
void attend_narrow(const SparseParams& params, const Context& context) {
  if (params.batch_invariant || params.num_rows > gpu::current_device_facts().num_sms)
    return narrow::run<Shape<1>>(params, context);
  narrow::run<Shape<3>>(params, context);
}

}  // namespace kvsieve::hopper
