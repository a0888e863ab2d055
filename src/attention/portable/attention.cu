// Attention for compute capability 8.0 and later.
#include "attention/backends.h"
#include "attention/narrow/kernel.cuh"

namespace kvsieve::portable {
namespace {

// Two groups share the keys.
struct Shape {
  static constexpr int kCrews = 1;
  static constexpr int kGroups = 2;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kSmBytes = 100 * 1024;
  static constexpr int kMaxRounds = 4;
  static constexpr bool kInBulk = false;
};

}  // namespace

void mla_attention(const AttentionParams& params, const Context& context) { narrow::run<Shape>(params, context); }

void sparse_mla_attention(const SparseParams& params, const Context& context) { narrow::run<Shape>(params, context); }

}  // namespace kvsieve::portable
