#include "attention/cpu/attender.h"

namespace kvsieve::cpu {

std::unique_ptr<Attender> make_attender(SimdLevel level, const QueryParams& params, const KeySource& source,
                                        const QueryTile& tile) {
  switch (level) {
#ifdef __x86_64__
    case SimdLevel::kAvx512Bf16:
    case SimdLevel::kAvx512:
      return make_avx512_attender(params, source, tile);
    case SimdLevel::kAvx2:
      return make_avx2_attender(params, source, tile);
#endif
    default:
      return make_scalar_attender(params, source, tile);
  }
}

}  // namespace kvsieve::cpu
