// Tiles of queries or keys in shared memory, and where an item's come from.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/work_item.cuh"
#include "common/ptx.cuh"
#include "common/swizzle.cuh"
#include "common/team.cuh"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

inline constexpr int kPanelValues = 64;
inline constexpr int kLatentPanels = kLatentDim / kPanelValues;  // the rope values are the next panel

// A panel holds 64 values of every vector, as swizzled rows.
template <int kRows>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * 128;

  std::uint8_t panels[kLatentPanels + 1][kPanelBytes];

  // The lane's row for load_matrices and store_matrices, on 16 rows and the 16 values from 16 * step on. The matrices
  // go down and then across.
  __device__ std::uint8_t* square(int first_row, int step) {
    return panels[step / 4] + first_row * 128 +
           (swizzled_offset(Warp::lane() % 16, Warp::lane() / 16 * 16) ^ step % 4 * 32);
  }

  // The lane's 16 bytes, where eight lanes take a row of a panel.
  __device__ std::uint8_t* chunk(int panel, int row) {
    return panels[panel] + swizzled_offset(row, Warp::lane() % 8 * 16);
  }

  // Eight lanes start to copy a vector into so many panels. A null vector is all zeros.
  template <int kPanels>
  __device__ void start_loading(int first_panel, int row, const std::uint16_t* vector) {
    std::uint8_t* target = chunk(first_panel, row);
    const std::uint16_t* source = vector + Warp::lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      ptx::copy_async_or_zero(target + i * kPanelBytes, source + i * kPanelValues, vector != nullptr);
  }

  // A key that only some queries see gets a weight of 0 from the others, which must not meet NaN or infinity.
  template <class Half, int kThreads>
  __device__ void make_values_finite(int thread) {
    auto* pairs = reinterpret_cast<std::uint32_t*>(panels);
#pragma unroll 1
    for (int i = thread; i < kLatentPanels * kPanelBytes / 4; i += kThreads) pairs[i] = finite_pair<Half>(pairs[i]);
  }
};

template <class T>
__device__ __forceinline__ T* pointer_from_lane(T* own, int lane) {
  return reinterpret_cast<T*>(Warp::from_lane(reinterpret_cast<std::uintptr_t>(own), lane));
}

// Query `index` of an item, in one of the arrays of queries or results; null past its last.
template <class T>
__device__ __forceinline__ T* query_vector(const AttentionParams& params, const Vectors<T>& vectors,
                                           const WorkItem& item, int index) {
  const int query = item.first_query + index;
  return index < item.num_queries ? vectors.at(params.num_heads.quotient(query), params.num_heads.remainder(query))
                                  : nullptr;
}

// The position before which query `index` of an item sees keys.
__device__ __forceinline__ int visible_end(const AttentionParams& params, const WorkItem& item, int index) {
  const int query = item.first_query + lesser(index, item.num_queries - 1);
  return lesser(params.visible(item.request, params.num_heads.quotient(query)), item.end_key);
}

// Where a key is in the cache. Nothing waits for its page id until vector() is called.
class KeyPlace {
 public:
  __device__ KeyPlace(const AttentionParams& params, const WorkItem& item, int position)
      : offset_(params.offset_in_page(position)) {
    if (position < item.end_key) page_ = params.page(item.request, position);
  }

  __device__ int page() const { return page_.low; }
  __device__ int offset() const { return offset_; }

  // Null for a key that is unseen.
  __device__ const std::uint16_t* vector(const AttentionParams& params,
                                         const Vectors<const std::uint16_t>& keys) const {
    return page_.below(params.num_pages) ? keys.at(page_.low, offset_) : nullptr;
  }

 private:
  RawIndex page_{.low = -1};
  int offset_;
};

}  // namespace kvsieve::gpu
