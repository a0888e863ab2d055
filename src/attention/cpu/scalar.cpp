// Attention without intrinsics. The compiler maps the four lanes to the target's baseline vectors, such as SSE2 or
// NEON.
#include "formats/fp8.h"

#define KVSIEVE_TARGET
#include "attention/cpu/lane_attender.h"

namespace kvsieve::cpu {
namespace {

struct Scalar {
  using Vector [[gnu::vector_size(16)]] = float;
  static constexpr int kVectorsAtOnce = 2;
  static constexpr int kLinesAtOnce = 4;

  static Vector from_half(const std::uint16_t* bits) {
    return Vector{half_to_float(bits[0]), half_to_float(bits[1]), half_to_float(bits[2]), half_to_float(bits[3])};
  }

  static Vector from_bfloat16(const std::uint16_t* bits) {
    using Halves [[gnu::vector_size(8)]] = std::uint16_t;
    using Wide [[gnu::vector_size(16)]] = std::uint32_t;
    Halves halves;
    std::memcpy(&halves, bits, sizeof(halves));
    return reinterpret_cast<Vector>(__builtin_convertvector(halves, Wide) << 16);
  }

  static Vector multiply_add(Vector lanes, float value, Vector sums) { return sums + lanes * value; }
};

}  // namespace

std::unique_ptr<Attender> make_scalar_attender(const QueryParams& params, const KeySource& source,
                                               const QueryTile& tile) {
  return make_lane_attender<Scalar>(params, source, tile);
}

}  // namespace kvsieve::cpu
