// prepare_mla on the CPU, where one lane holds a whole token.
#include "formats/quantise_cpu.h"
#include "prepare/faults.h"
#include "prepare/mla/token.h"

namespace kvsieve::cpu {

void prepare_mla(const char* call, const MlaParams& params, const Context& context) {
  const KeyPaging& batch = params.batch;
  for (int row = 0; row < batch.num_rows; ++row) row_fault(params.rotation, batch, 1, row).raise(call);
  const OneLane lane;
  const auto find_request = [&](int row) { return request_of(batch, row); };
  with_float_type(params.dtype, [&]<DType kType>() {
    store_in_parallel(params.num_queries, context, [&](int index) { rotate_query<kType>(lane, params, index); });
    if (batch.num_requests == 0) return;
    store_in_parallel(batch.num_rows, context, [&](int row) { prepare_token<kType>(lane, params, row, find_request); });
  });
}

}  // namespace kvsieve::cpu
