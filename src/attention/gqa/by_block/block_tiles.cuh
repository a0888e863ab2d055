// A block's keys and values in shared memory, in the dtype of the queries.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/places.cuh"
#include "attention/gqa/by_block/launch.h"
#include "attention/hopper/tile.cuh"
#include "cuda/ptx/sm90.cuh"

namespace kvsieve::gpu::by_block {

// A thread looks up each key and each value.
inline constexpr int kThreads = 2 * kKeys;

template <int kRows>
struct VectorRows : hopper::Panels<kDim / hopper::kPanelValues, kRows> {
  static constexpr int kChunks = kDim / 8;

  __device__ std::uint8_t* at(int row, int chunk) {
    return this->panels[chunk / 8] + swizzled_offset(row, chunk % 8 * 16);
  }

  // By a warp, whose first kCount lanes each have the vector of a row. A null one is all zeros.
  template <int kCount>
  __device__ void start_copying(int first_row, const void* own) {
#pragma unroll 8
    for (int first = 0; first < kCount; first += Warp::kThreads / kChunks) {
      const int row = first + Warp::lane() / kChunks;
      const uint4* const vector = pointer_from_lane(static_cast<const uint4*>(own), row);
      ptx::copy_async_or_zero(at(first_row + row, Warp::lane() % kChunks), vector + Warp::lane() % kChunks,
                              vector != nullptr);
    }
    ptx::commit_copies();
  }
};

// Methods are called by all threads.
template <class Half>
struct BlockTiles {
  VectorRows<kKeys> keys;
  VectorRows<kKeys> values;
  alignas(16) std::uint32_t seen[kKeys / Warp::kThreads];  // a bit for each key; the others are zeros

  // Calls meanwhile() while they come. Returns whether all values are finite.
  template <class Meanwhile>
  __device__ bool load(const Launch& params, const Item& item, int num_keys, int warp, Meanwhile meanwhile) {
    const bool has_values = warp >= kKeys / Warp::kThreads;
    const int first_row = warp * Warp::kThreads % kKeys;
    const int key = first_row + Warp::lane();
    const int token = item.block * kKeys + key;
    const PagedCache& cache = params.paging.cache;
    const PageAndOffset place =
        params.resolved({key < num_keys ? params.paging.request_line(item.request).page(cache, token) : no_page(),
                         cache.offset_of(token)});
    const std::uint8_t* own = (has_values ? params.values : params.keys).at(place.page, place.offset, params.key_head);
    if (place.page < 0) own = nullptr;
    const unsigned bits = __ballot_sync(Warp::kAll, place.page >= 0);
    if (!has_values && Warp::lane() == 0) seen[warp] = bits;

    VectorRows<kKeys>& rows = has_values ? values : keys;
    if (params.is_fp8) {
      widen(rows, first_row, own, meanwhile);
    } else {
      rows.template start_copying<Warp::kThreads>(first_row, own);
      meanwhile();
    }
    ptx::wait_copies<0>();
    __syncwarp();  // the warp's rows are written
    const bool is_finite = !has_values || is_finite_row(key);
    ptx::fence_async_proxy();  // the tensor cores read them next
    return __syncthreads_and(is_finite) != 0;
  }

 private:
  // Eight lanes take a vector of FP8 values, which are exact in both dtypes.
  template <class Meanwhile>
  __device__ static void widen(VectorRows<kKeys>& rows, int first_row, const std::uint8_t* own, Meanwhile meanwhile) {
    const auto pair = [](std::uint32_t halves) {
      const float2 two = __half22float2(reinterpret_cast<const __half2&>(halves));
      return kIsBfloat<Half> ? pack_pair<Half>(two.x, two.y) : halves;
    };
    const auto eight = [&](std::uint32_t first, std::uint32_t second) {
      const uint2 low = widen_e4m3(first);
      const uint2 high = widen_e4m3(second);
      return uint4{pair(low.x), pair(low.y), pair(high.x), pair(high.y)};
    };
    // Lanes write their two chunks in the order that keeps them in different banks.
    const int part = Warp::lane() % 8;
    const bool swaps = part >= 4;
    uint4 codes[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint8_t* const vector = pointer_from_lane(own, 4 * i + Warp::lane() / 8);
      if (vector != nullptr) codes[i] = __ldcg(reinterpret_cast<const uint4*>(vector) + part);
    }
    meanwhile();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4 all = codes[i / 2];
      const bool is_second = (i % 2 != 0) != swaps;
      store_as(rows.at(first_row + i / 2 * 4 + Warp::lane() / 8, 2 * part + (is_second ? 1 : 0)),
               eight(is_second ? all.z : all.x, is_second ? all.w : all.y));
    }
  }

  __device__ bool is_finite_row(int row) {
    using Pair = std::conditional_t<kIsBfloat<Half>, __nv_bfloat162, __half2>;
    Pair zeros = {};
#pragma unroll 8
    for (int chunk = 0; chunk < VectorRows<kKeys>::kChunks; ++chunk) {
      const auto four = load_as<uint4>(values.at(row, chunk));
      for (const std::uint32_t pair : {four.x, four.y, four.z, four.w})
        zeros = __hfma2(reinterpret_cast<const Pair&>(pair), Pair{}, zeros);
    }
    return __hbeq2(zeros, Pair{});
  }
};

}  // namespace kvsieve::gpu::by_block
