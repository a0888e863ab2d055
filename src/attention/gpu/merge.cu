// Joins results over parts of the keys by their log-sum-exp: attention's own partial results, or a caller's states.
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/backends.h"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/kernels.h"
#include "attention/gpu/results.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/score_types.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPartialThreads = kMergeWarps * Warp::kThreads;

// Some values of a result, over the states so far. Unless kEmptyIsZero, a state of no keys may hold anything.
template <int kFours, bool kEmptyIsZero>
class State {
 public:
  // Adds the states first, first + step .. below end. read(i, values) loads a state's values and returns its lse.
  template <class Read>
  __device__ void add_all(int first, int end, int step, Read read) {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (; first < end; first += kBatch * step) {
      float4 values[kBatch][kFours];
      float lses[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) lses[i] = read(first + i * step < end ? first + i * step : first, values[i]);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) lses[i] = first + i * step < end ? lses[i] : -INFINITY;
      raise_top(fmaxf(fmaxf(lses[0], lses[1]), fmaxf(lses[2], lses[3])));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = ptx::exp2(lses[i] - top_);
        total_ += weight;
#pragma unroll
        for (int j = 0; j < 4 * kFours; ++j) {
          const float value = (&values[i][j / 4].x)[j % 4];
          sums_[j] = fmaf(kEmptyIsZero || lses[i] != -INFINITY ? value : 0.0F, weight, sums_[j]);
        }
      }
    }
  }

  // By a whole warp. Adds up the lanes that are multiples of `step` apart.
  __device__ void add_lanes(int step) {
    if (step == Warp::kThreads) return;
    float top = top_;
#pragma unroll 1
    for (int distance = step; distance < Warp::kThreads; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(Warp::kAll, top, distance));
    raise_top(top);
#pragma unroll 1
    for (int distance = step; distance < Warp::kThreads; distance *= 2) {
      total_ += __shfl_xor_sync(Warp::kAll, total_, distance);
      for (float& sum : sums_) sum += __shfl_xor_sync(Warp::kAll, sum, distance);
    }
  }

  __device__ float lse() const { return top_ + ptx::log2(total_); }

  __device__ float4 result(int four, float share = 1.0F) const {
    const float scale = total_ == 0.0F ? 0.0F : share * ptx::reciprocal(total_);
    const float* sums = sums_ + 4 * four;
    return {sums[0] * scale, sums[1] * scale, sums[2] * scale, sums[3] * scale};
  }

 private:
  __device__ void raise_top(float top) {
    top = fmaxf(top, top_);
    const float factor = ptx::exp2(top_ - top);
    top_ = top;
    total_ *= factor;
    for (float& sum : sums_) sum *= factor;
  }

  float sums_[4 * kFours] = {};
  float top_ = -FLT_MAX;
  float total_ = 0.0F;
};

// By a warp, from all of a query's partials.
__device__ float max_logit(const Partial* partials, const Partial& own) {
  float top = -INFINITY;
#pragma unroll 1
  for (int i = Warp::lane(); i < own.num_pieces; i += Warp::kThreads) top = fmaxf(top, partials[i].top);
#pragma unroll 1
  for (int distance = 1; distance < Warp::kThreads; distance *= 2)
    top = fmaxf(top, __shfl_xor_sync(Warp::kAll, top, distance));
  return top;
}

// A warp for each partial. Some of a query's divide its values among them.
// A lane takes two fours of values, half a vector apart.
template <class Half, int kValues, bool kIsRegular>
__global__ void __launch_bounds__(kPartialThreads, 2)
    merge_partials_kernel(const __grid_constant__ MergeLaunch params) {
  constexpr int kFours = kValues / 4;
  constexpr int kShift = std::countr_zero(unsigned{kFours / 2});  // of the lanes that a vector needs in all
  ptx::let_next_kernel_launch();  // the kernel before is ours, and has waited for all that came before the call
  wait_for_earlier_kernels(params);

  const AttentionScratch& scratch = params.scratch;
  const int warps = static_cast<int>(gridDim.x * blockDim.x / Warp::kThreads);
#pragma unroll 1
  for (int index = static_cast<int>(Warp::uniform_index() * gridDim.x + blockIdx.x); index < scratch.capacity;
       index += warps) {
    Partial own{.query = params.pieces.quotient(index),
                .piece = static_cast<std::uint16_t>(params.pieces.remainder(index)),
                .num_pieces = static_cast<std::uint16_t>(params.pieces)};
    if constexpr (!kIsRegular) {
      // Reading along with the count saves a round trip. Entries past it were never written, and are dropped below.
      if (ptx::kForSanitizer && index >= __ldcg(scratch.num_partials)) return;  // or initcheck would report them
      own = __builtin_bit_cast(Partial, __ldcg(reinterpret_cast<const int4*>(scratch.partials + index)));
      // Every partial has two pieces or more. Asking keeps the compiler from reading it only after the count.
      if (lesser(__ldcg(scratch.num_partials) - index, own.num_pieces - 1) <= 0) return;
    }
    // Up to eight warps read whole lines. More join only when that would take a second batch of loads.
    const int lanes_shift =
        kShift - lesser(greater(lesser(31 - __clz(own.num_pieces), 3), 31 - __clz(own.num_pieces - 1)), kShift - 1);
    const int lanes = 1 << lanes_shift;
    const int four = own.piece * lanes + (Warp::lane() & (lanes - 1));
    if (own.piece * lanes >= kFours / 2) continue;

    State<2, true> state;
    const int first = index - own.piece;
    state.add_all(first + (Warp::lane() >> lanes_shift), first + own.num_pieces, Warp::kThreads >> lanes_shift,
                  [&](int i, float4(&values)[2]) {
                    const float4* vector = reinterpret_cast<const float4*>(scratch.values) + i * (kMaxLatentValues / 4);
                    values[0] = vector[four];
                    values[1] = vector[four + kFours / 2];
                    return scratch.partials[i].lse;
                  });
    state.add_lanes(lanes);
    const float top =
        params.max_logits.data != nullptr && own.piece == 0 ? max_logit(scratch.partials + first, own) : 0.0F;
    if (Warp::lane() >= lanes) continue;

    std::uint32_t* pairs =
        reinterpret_cast<std::uint32_t*>(query_vector(params, params.out, own.query)) + four / 4 * 8 + four % 4;
    const float share = share_beside_sink(params, own.query, state.lse());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 result = state.result(i, share);
      pairs[i * kFours] = pack_pair<Half>(result.x, result.y);
      pairs[i * kFours + 4] = pack_pair<Half>(result.z, result.w);
    }
    if (four == 0)
      params.write_lse(params.num_heads.quotient(own.query), params.num_heads.remainder(own.query), state.lse(), top);
  }
}

// A thread for each four values.
template <class Value>
__global__ void __launch_bounds__(kThreads) merge_states_kernel(const __grid_constant__ MergeParams params) {
  wait_for_earlier_kernels();

  const int fours = params.dim / 4;
  const float to_base_2 = 1.0F / params.lse_unit;
  const std::int64_t count = std::int64_t{params.num_rows} * params.num_heads * fours;
  for (std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += gridDim.x * kThreads) {
    const int query = static_cast<int>(index / fours);
    const int column = 4 * static_cast<int>(index % fours);
    const int row = query / params.num_heads;
    const int head = query % params.num_heads;
    const Value* source = static_cast<const Value*>(params.values) + row * params.values_row_stride +
                          head * params.values_head_stride + column;
    State<1, false> state;
    state.add_all(0, params.num_states, 1, [&](int i, float4(&values)[1]) {
      values[0] = reinterpret_cast<const FourScores<Value>*>(source + i * params.values_state_stride)->widened();
      return params.lse(row, head, i) * to_base_2;
    });
    const float4 result = state.result(0);
    Value* target =
        static_cast<Value*>(params.out) + row * params.out_row_stride + head * params.out_head_stride + column;
    *reinterpret_cast<FourScores<Value>*>(target) = {
        {Value(result.x), Value(result.y), Value(result.z), Value(result.w)}};
    if (column == 0) *params.out_lse.at(row, head) = state.lse() * params.lse_unit;
  }
}

}  // namespace

void merge_partials(const DeviceFacts& device, const MergeLaunch& params, int blocks, void* stream) {
  const bool is_regular = params.pieces > 1;
  const LaunchShape shape{blocks, kPartialThreads};
  const auto launch = [&]<class Half, int kValues>() {
    if (is_regular) return launch_dependent<merge_partials_kernel<Half, kValues, true>>(device, shape, stream, params);
    launch_dependent<merge_partials_kernel<Half, kValues, false>>(device, shape, stream, params);
  };
  with_half(params, [&]<class Half>(Half) {
    if (params.out_dim() == 128) return launch.template operator()<Half, 128>();
    if (params.out_dim() == 256) return launch.template operator()<Half, 256>();
    launch.template operator()<Half, kMaxLatentValues>();
  });
}

void merge_states(const MergeParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const std::int64_t blocks =
      ceil_div<std::int64_t>(std::int64_t{params.num_rows} * params.num_heads * (params.dim / 4), kThreads);
  const LaunchShape shape{static_cast<int>(lesser<std::int64_t>(greater<std::int64_t>(blocks, 1), 32 * device.num_sms)),
                          kThreads};
  if (params.dtype == DType::kFloat32)
    return launch_dependent<merge_states_kernel<float>>(device, shape, context.stream, params);
  if (params.dtype == DType::kFloat16)
    return launch_dependent<merge_states_kernel<__half>>(device, shape, context.stream, params);
  launch_dependent<merge_states_kernel<__nv_bfloat16>>(device, shape, context.stream, params);
}

}  // namespace kvsieve::gpu
