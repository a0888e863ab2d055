// The warpgroup that turns each tile's logits into softmax weights.
//
// A query's logits are spread over all four warps, so finding their maximum takes two barriers. Its weights are
// relative to a base instead, which is raised only when one of them would be too large. A huge base would lose the
// small terms that go into it, so such a query's logits are first shifted to near zero.
//
// The summers multiply FP8 values in float16, whose range is small. So a scale is split three ways: a unit for the key,
// which goes into the weight and its logarithm into the base; one for the group of values, which goes into the result;
// and the ratio that is left, by which the summers multiply.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared>
class Weigher {
  using Half = typename Shared::Half;
  using Launch = typename Shared::Launch;
  using Values = float[Shared::kValues];
  using Columns = float[Shared::kColumns];

 public:
  __device__ Weigher(Shared& storage, const Launch& params) : storage_(storage), params_(params) {}

  __device__ void run() {
    storage_.for_jobs([&](typename Shared::Job& job, unsigned) {
      if (rows_.first() == 0) job.results[own_query()].row = gpu::ResultRow(params_, job.item, own_query());
#pragma unroll
      for (int i = 0; i < Shared::kColumns; ++i) {
        bases_[i] = -FLT_MAX;  // finite, so that -inf less it is not NaN
        sums_[i] = 0.0F;
        tops_[i] = -INFINITY;
      }
      own_base_ = -FLT_MAX;
      own_shift_ = 0.0F;
      for (float& unit : group_units_) unit = 0x1p-100F;
      gpu::wait_for_earlier_kernels();
      if constexpr (!gpu::kIsDense<Launch>) {
        storage_.schedule.prefetch_after(params_, job.item, threadIdx.x % kWarpgroupThreads);
        __syncwarp();
      }
      Shared::for_tiles(job.item, cursor_, [&](int position) {
        stage().landed.wait(cursor_.parity);
        stage().has_keys() ? weigh(job.item, position) : stage().multiplied.wait(cursor_.parity);
        ptx::fence_async_proxy();  // the tensor cores read the weights next, and the copy engine writes the keys
        stage().weighed.arrive();
      });
      finish(job);
    });
  }

 private:
  // Logarithms of the weight that a raised base gives the largest, and of how far it may then grow. A largest weight of
  // exactly 1 keeps bfloat16 from rounding it.
  static constexpr float kFirstWeight = Shared::kIsFp8 ? 7.0F : gpu::kTopWeight<Half>;
  static constexpr float kGrowth = Shared::kIsFp8 ? 8.0F : 0.0F;

  // Beyond this size, the rounding of a base would matter to the weights.
  static constexpr float kHuge = 0x1p20F;

  static constexpr float kMaxRatio = 128.0F;  // times the largest E4M3 value, it still fits float16
  static constexpr int kOwnGroups = Shared::kScaleGroups / 4;

  __device__ static float max(float a, float b) { return fmaxf(a, b); }

  __device__ typename Shared::Stage& stage() const { return storage_.stages[cursor_.stage]; }
  __device__ static void sync() { ptx::named_barrier<kWeigherBarrier, kWarpgroupThreads>(); }
  __device__ static int own_query() { return Warp::lane() % Shared::kTileQueries; }
  __device__ bool keeps_tops() const { return !gpu::kIsDense<Launch> && params_.max_logits.data != nullptr; }

  __device__ void weigh(const gpu::WorkItem& item, int position) {
    float units[2] = {1.0F, 1.0F};
    bool is_too_high = own_shift_ != 0.0F;
    if constexpr (Shared::kIsFp8) is_too_high |= write_ratios(units, is_ragged(item, position));
    const std::uint64_t seen = Warp::from_lane(stage().seen.bits(), 0);

    stage().multiplied.wait(cursor_.parity);
    Values logits;
#pragma unroll
    for (int i = 0; i < Shared::kValues; i += 4) {
      const float4 four = storage_.tiles[cursor_.stage].four_logits(rows_, i / 4);
      logits[i] = four.x;
      logits[i + 1] = four.y;
      logits[i + 2] = four.z;
      logits[i + 3] = four.w;
    }
    if (seen != ~std::uint64_t{0} || is_ragged(item, position)) mask(logits, item, position, seen);

    Columns heights;
#pragma unroll
    for (float& logit : logits) logit = __fmul_rn(logit, params_.scale_log2);
    find_heights(logits, units, heights);
#pragma unroll
    for (int i = 0; i < Shared::kColumns; ++i) is_too_high |= heights[i] - kGrowth > bases_[i];
    if (keeps_tops()) {
#pragma unroll
      for (int i = 0; i < Shared::kColumns; ++i) tops_[i] = fmaxf(tops_[i], fmaxf(at(logits, 0, i), at(logits, 1, i)));
    }
    const bool rescales = ptx::named_barrier_or<kWarpgroupThreads>(kWeigherBarrier, is_too_high);
    if (rescales) raise_bases(logits, units, heights);
    stage().rescales = rescales;

#pragma unroll
    for (int i = 0; i < Shared::kValues; ++i) {
      logits[i] = ptx::exp2(logits[i] - bases_[Shared::column_of(i)]);
      sums_[Shared::column_of(i)] += logits[i];
    }
    write_weights<std::conditional_t<Shared::kIsFp8, __half, Half>>(0, logits, {units[0], units[1]});
    if (Shared::Format::kEndsPlain) write_weights<Half>(1, logits, {1.0F, 1.0F});
  }

  __device__ static float at(const Values& values, int row, int column) {
    return values[column / 2 * 4 + 2 * row + column % 2];
  }

  // The base under which the larger of a thread's two weights for each query would be the first weight.
  __device__ static void find_heights(const Values& logits, const float (&units)[2], Columns& heights) {
#pragma unroll
    for (int i = 0; i < Shared::kColumns; ++i) {
      const auto height = [&](int row) {
        if constexpr (Shared::kIsFp8) return at(logits, row, i) + (ptx::log2(units[row]) - kFirstWeight);
        return at(logits, row, i) - kFirstWeight;
      };
      heights[i] = fmaxf(height(0), height(1));
    }
  }

  // The four lanes that hold a key divide its groups among them.
  __device__ static int own_group(int i) { return Warp::lane() % 4 * kOwnGroups + i; }

  // Sets the units of the lane's keys. Returns whether some group's has changed.
  __device__ bool write_ratios(float (&units)[2], bool is_ragged) {
    float ratios[2][kOwnGroups];
    Columns tops = {};
    bool is_too_large = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = 0x1p-40F;
#pragma unroll
      for (int i = 0; i < kOwnGroups; ++i) {
        const bool exists = own_group(i) * Shared::kSegmentsPerScale < Shared::kFp8Segments;
        ratios[row][i] = exists ? storage_.tiles[cursor_.stage].keys.scale(rows_.held() + 8 * row, own_group(i)) : 0.0F;
        if (is_ragged) ratios[row][i] = gpu::finite_or_zero(ratios[row][i]);  // for the reason that mask gives
        top = fmaxf(top, fabsf(ratios[row][i]));
      }
      units[row] = gpu::row_max(top) / kMaxRatio;
#pragma unroll
      for (int i = 0; i < kOwnGroups; ++i) {
        ratios[row][i] *= ptx::reciprocal(units[row]);
        tops[i] = fmaxf(tops[i], fabsf(ratios[row][i]));
        is_too_large |= tops[i] > (kMaxRatio + 1) * group_units_[i];
      }
    }

    // With this much room, groups of like sizes get a unit of 1 from the first tile on.
    const bool raises = ptx::named_barrier_or<kWarpgroupThreads>(kWeigherBarrier, is_too_large);
    const float needed = raises ? fminf(reduce(tops, max) * (16 / kMaxRatio), 1.0F) : 0.0F;
    const int key = Warp::lane() / 4;
#pragma unroll
    for (int i = 0; i < kOwnGroups; ++i) {
      const float unit = fmaxf(group_units_[i], Warp::from_lane(needed, Shared::query_of(i)));
      stage().group_factors[own_group(i)] = unit == group_units_[i] ? 1.0F : group_units_[i] * ptx::reciprocal(unit);
      group_units_[i] = unit;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        stage().ratios[own_group(i)][key / 2 * 16 + rows_.first() / 4 + 2 * row + key % 2] =
            __float2half_rn(ratios[row][i] * ptx::reciprocal(unit));
      }
    }
    return raises;
  }

  // Whether some of the tile's keys are seen by only some queries.
  __device__ static bool is_ragged(const gpu::WorkItem& item, int position) {
    return gpu::kIsDense<Launch> &&
           Warp::from_lane(item.common_end < lesser(position + Shared::kTileKeys, item.end_key), 0);
  }

  // Such a key gets a weight of 0 from the others, which must not meet NaN or infinity.
  __device__ void mask(Values& logits, const gpu::WorkItem& item, int position, std::uint64_t seen) const {
    if (is_ragged(item, position)) {
      if (ptx::named_barrier_or<kWarpgroupThreads>(kWeigherBarrier, !gpu::are_finite(logits))) {
        auto& keys = storage_.tiles[cursor_.stage].keys;
        const int thread = threadIdx.x % kWarpgroupThreads;
        if constexpr (Shared::kIsFp8) {
          keys.template make_finite<Half, kWarpgroupThreads>(thread);
        } else {
          gpu::make_finite<Half, kWarpgroupThreads>(&keys, kLatentPanels * Tile::kPanelBytes, thread);
        }
      }
      const int own_end = gpu::visible_end(params_, item, own_query()) - position;
#pragma unroll
      for (int i = 0; i < Shared::kValues; ++i) {
        if (rows_.held() + 8 * Shared::row_of(i) >= Warp::from_lane(own_end, Shared::query_of(Shared::column_of(i))))
          logits[i] = -INFINITY;
      }
    }
    const auto own = static_cast<unsigned>(seen >> rows_.held());
#pragma unroll
    for (int i = 0; i < Shared::kValues; ++i) {
      if ((own >> 8 * Shared::row_of(i) & 1U) == 0) logits[i] = -INFINITY;
    }
  }

  // Combines a column over all of the warpgroup's rows, for own_query(). Lanes trade halves of their columns, until
  // each has one left. The warpgroup must sync again before the next call.
  template <class Combine>
  __device__ float reduce(Columns& columns, Combine combine) const {
    int column = 0;
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const int distance = 16 >> step;
      const int count = Shared::kColumns / 2 >> step;
      const bool is_upper = count > 0 && (Warp::lane() & distance) != 0;
#pragma unroll
      for (int i = 0; i < Shared::kColumns / 2; ++i) {
        if (i > 0 && i >= count) break;
        const float given = is_upper ? columns[i] : columns[i + count];
        columns[i] = combine(is_upper ? columns[i + count] : columns[i], __shfl_xor_sync(Warp::kAll, given, distance));
      }
      column += is_upper ? count : 0;
    }
    storage_.reduced[rows_.first() / WarpRows::kCount].values[Shared::query_of(column)] = columns[0];
    sync();
    const auto of_warp = [&](int warp) { return storage_.reduced[warp].values[own_query()]; };
    return combine(combine(of_warp(0), of_warp(1)), combine(of_warp(2), of_warp(3)));
  }

  // While some query is shifted, every tile comes here.
  __device__ void raise_bases(Values& logits, const float (&units)[2], Columns& heights) {
    float height = reduce(heights, max);
    const float unshifted = fmaxf(own_shift_ + own_base_, height);
    const float shift = fabsf(unshifted) > kHuge && unshifted > -FLT_MAX ? unshifted : 0.0F;
    if (__builtin_expect(__any_sync(Warp::kAll, shift != 0.0F || own_shift_ != 0.0F), false)) {
      own_base_ = fmaxf(own_base_ + (own_shift_ - shift), -FLT_MAX);
      own_shift_ = shift;
#pragma unroll
      for (int i = 0; i < Shared::kValues; ++i)
        logits[i] -= Warp::from_lane(shift, Shared::query_of(Shared::column_of(i)));
      find_heights(logits, units, heights);
      sync();  // the first reduction is read
      height = reduce(heights, max);
    }
    const float base = fmaxf(own_base_, height);
    const float factor = ptx::exp2(own_base_ - base);
    own_base_ = base;
    stage().factors.values[own_query()] = factor;
#pragma unroll
    for (int i = 0; i < Shared::kColumns; ++i) {
      bases_[i] = Warp::from_lane(base, Shared::query_of(i));
      sums_[i] *= Warp::from_lane(factor, Shared::query_of(i));
    }
  }

  template <class Weight>
  __device__ void write_weights(int panel, const Values& weights, float2 units) const {
    const int matrix = Warp::lane() / 8;
    std::uint8_t* row = storage_.tiles[cursor_.stage].weights.panels[panel] +
                        gpu::swizzled_offset(matrix / 2 * 8 + Warp::lane() % 8, 2 * rows_.first() + matrix % 2 * 16);
#pragma unroll
    for (int i = 0; i < Shared::kValues; i += 8)
      ptx::store_matrices<true>(row + 2 * i * 128, gpu::pack_square<Weight>(weights + i, units));
  }

  __device__ void finish(typename Shared::Job& job) {
    float top = -INFINITY;
    sync();  // the last reduction is read
    if (keeps_tops()) {
      top = reduce(tops_, max);
      sync();
    }
    const float sum = reduce(sums_, [](float a, float b) { return a + b; });
    if (rows_.first() != 0) return;
    const gpu::SoftmaxTotal total{sum == 0.0F ? 0.0F : ptx::reciprocal(sum), own_shift_ + (own_base_ + ptx::log2(sum)),
                                  top};
    job.results[own_query()].scale = result_scale(params_, job.item, own_query(), total);
#pragma unroll
    for (int i = 0; i < kOwnGroups && Shared::kIsFp8; ++i) job.group_units[own_group(i)] = group_units_[i];
    job.totalled.arrive();
    write_lse(params_, job.item, Warp::lane(), total);
  }

  Shared& storage_;
  const Launch& params_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
  Columns bases_;  // in base 2, as the next two
  Columns tops_;
  float own_base_;  // of own_query(), less its shift
  float own_shift_;
  float group_units_[kOwnGroups];
  Columns sums_;  // of the weights of this thread's keys
};

}  // namespace kvsieve::hopper::narrow
