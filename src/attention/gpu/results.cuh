// Writes what an item gives for its queries: their results, or partial ones for the merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/places.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gpu/work_item.cuh"
#include "cuda/ptx/sm80.cuh"

namespace kvsieve::gpu {

// What a sink leaves of a query's weights.
__device__ __forceinline__ float share_beside_sink(const QueryParams& params, int query, float lse) {
  constexpr float kLog2E = 1.442695041F;
  if (params.sinks.data == nullptr || lse == -INFINITY) return 1.0F;
  return ptx::reciprocal(1.0F + ptx::exp2(fmaf(*params.sinks.at(0, params.num_heads.remainder(query)), kLog2E, -lse)));
}

// Turns the weighted sum of query `index` into its result, or its partial one.
template <class Launch>
__device__ __forceinline__ float result_scale(const Launch& params, const WorkItem& item, int index,
                                              SoftmaxTotal total) {
  if (kIsDense<Launch> || item.num_pieces > 1) return total.scale;
  return total.scale * share_beside_sink(params, item.first_query + query_offset(params, index), total.lse);
}

template <class Launch>
__device__ __forceinline__ void write_lse(const Launch& params, const WorkItem& item, int index, SoftmaxTotal total) {
  const int offset = query_offset(params, index);
  if (offset >= item.num_queries) return;
  const int query = item.first_query + offset;
  if (item.num_pieces > 1) {
    params.scratch.partials[item.first_partial + offset * item.num_pieces] = {
        total.lse, total.top, query, static_cast<std::uint16_t>(item.piece),
        static_cast<std::uint16_t>(item.num_pieces)};
    return;
  }
  params.write_lse(params.num_heads.quotient(query), params.num_heads.remainder(query), total.lse, total.top);
}

// Where the values of a query's result go, whole or partial.
class ResultRow {
 public:
  ResultRow() = default;

  template <class Launch>
  __device__ ResultRow(const Launch& params, const WorkItem& item, int index) {
    const int offset = query_offset(params, index);
    void* whole = query_vector(params, params.out, item.first_query + offset);
    void* partial = params.scratch.values + (item.first_partial + offset * item.num_pieces) * kMaxLatentValues;
    values_ = offset >= item.num_queries ? nullptr : (item.num_pieces > 1 ? partial : whole);
  }

  __device__ bool exists() const { return values_ != nullptr; }

  // Writes two neighbouring values: those from `first`, a multiple of 16, plus twice `pair`, which is below 8.
  template <class Half, bool kIsPartial>
  __device__ void write_pair(unsigned first, unsigned pair, float low, float high) const {
    __builtin_assume(__isGlobal(values_));
    if constexpr (kIsPartial) {
      (static_cast<float2*>(values_) + (pair % 4 * 2 + pair / 4))[first / 2] = {low, high};
    } else {
      (static_cast<std::uint32_t*>(values_) + pair)[first / 2] = pack_pair<Half>(low, high);
    }
  }

  // Of a whole result, from `first` on, which is a multiple of four.
  template <class Half>
  __device__ void write_four(unsigned first, float4 four) const {
    __builtin_assume(__isGlobal(values_));
    static_cast<uint2*>(values_)[first / 4] = {pack_pair<Half>(four.x, four.y), pack_pair<Half>(four.z, four.w)};
  }

  // The lane's 16 bytes, of those that four lanes write from byte `first` on.
  __device__ void write_chunk(unsigned first, uint4 chunk) const {
    __builtin_assume(__isGlobal(values_));
    (static_cast<uint4*>(values_) + Warp::lane() % 4)[first / sizeof(uint4)] = chunk;
  }

 private:
  void* values_;
};

}  // namespace kvsieve::gpu
