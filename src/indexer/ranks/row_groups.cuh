// Splits a slab of rows evenly over the blocks, on the device.
//
// Neighbouring rows that see the same keys form a group, which reads each key once. Its work comes in steps of equally
// many keys. The groups' costs are laid end to end, and a step belongs to the block in whose share its cost starts.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "indexer/ranks/slab.h"
#include "paging/paged_rows.h"

namespace kvsieve::gpu {

struct RowKeys {
  int length;
  int line;  // of the table, or the first of its flat keys
};

// A row has no keys without a request, or without a line of the table. Its loads wait for each other as little as they
// can.
__device__ __forceinline__ RowKeys paged_keys_of(const PagedParams& params, int row, int max_length) {
  const RawIndex length = params.seq_lens.raw(row);
  const RowRange live = params.live_rows();
  if (row < live.begin || row >= live.end) return {};
  const RawIndex line = params.table.raw_line(params.request(row));
  return {params.table.has(line) ? length.clamped(max_length) : 0, line.low};
}

// The steps of a group that are in this block's share.
struct GroupPart {
  int first_row;
  int num_rows;
  RowKeys keys;  // of the longest row
  int begin;
  int end;
};

struct RowGroupsStorage {
  int lines[RankSlab::kMaxRows];                                  // -1 for a row that needs no scoring
  int lengths[RankSlab::kMaxRows];                                // in the end, a group's first row has the longest
  std::uint32_t starts[RankSlab::kMaxRows / Warp::kThreads + 1];  // a bit for each row, and one for the end
  int warp_costs[Warp::kThreads];
  int first_row;  // the group in which the share begins
  int first_cost;
  int begin;
  int end;
};

// Costs has step_shift(), max_rows(), which is a power of two, of_step(num_rows), and kStart, the cost of a group
// before its first step.
template <int kThreads, class Costs>
class RowGroups {
 public:
  __device__ RowGroups(RowGroupsStorage& storage, const RankSlab& slab, Costs costs)
      : storage_(storage), slab_(slab), costs_(costs) {}

  // By the whole block. describe(row, is_own) returns the row's keys that need scoring. A row is one block's own.
  template <class Describe>
  __device__ void plan(Describe describe) {
    const int count = slab_.num_rows();
#pragma unroll 1
    for (int i = thread(); i < count; i += kThreads) {
      const RowKeys keys = describe(slab_.rows.begin + i, (i + blockIdx.x + 1) % gridDim.x == 0);
      storage_.lines[i] = keys.length > 0 ? keys.line : -1;
      storage_.lengths[i] = keys.length;
    }
    __syncthreads();  // the rows are described
#pragma unroll 1
    for (int first = Warp::uniform_index() * Warp::kThreads; first <= count; first += kThreads) {
      const int i = first + Warp::lane();
      const bool starts =
          i >= count || (i & (costs_.max_rows() - 1)) == 0 || storage_.lines[i] != storage_.lines[i - 1];
      const std::uint32_t bits = __ballot_sync(Warp::kAll, starts);
      if (Warp::lane() == 0) storage_.starts[first / Warp::kThreads] = bits;
    }
    __syncthreads();  // the groups are marked
#pragma unroll 1
    for (int i = thread(); i < count; i += kThreads) {
      if (is_start(i) || (!is_start(i + 1) && storage_.lengths[i] <= storage_.lengths[i + 1])) continue;
      atomicMax(&storage_.lengths[start_of(i)], storage_.lengths[i]);
    }
    Warp::rejoin();
    __syncthreads();  // the groups have their lengths
    find_share();
    __syncthreads();  // the share is written
    row_ = storage_.first_row;
    cost_ = storage_.first_cost;
  }

  // By whole warps, each at its own pace. Returns false once the share has ended.
  __device__ bool next(GroupPart& part) {
    while (Warp::uniform(cost_ < storage_.end) != 0) {
      const int size = size_of(row_);
      const RowKeys keys{storage_.lengths[row_], storage_.lines[row_]};
      const int step_cost = costs_.of_step(size);
      const auto steps_before = [&](int cut) {
        return Warp::uniform(
            lesser<int>(ceil_div<unsigned>(greater(cut - cost_ - Costs::kStart, 0), step_cost), steps_in(keys.length)));
      };
      part = {slab_.rows.begin + row_, Warp::uniform(size), keys, steps_before(storage_.begin),
              steps_before(storage_.end)};
      cost_ += cost_of(size, keys.length);
      row_ += size;
      if (part.begin < part.end) return true;
    }
    return false;
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ bool is_start(unsigned i) const { return (storage_.starts[i / 32] >> i % 32 & 1U) != 0; }
  __device__ int steps_in(int length) const { return (length + (1 << costs_.step_shift()) - 1) >> costs_.step_shift(); }

  __device__ int start_of(unsigned i) const {
    int word = static_cast<int>(i / 32);
    std::uint32_t bits = storage_.starts[word] & ~0U >> (31 - i % 32);
#pragma unroll 1
    while (bits == 0) bits = storage_.starts[--word];
    return 32 * word + 31 - __clz(static_cast<int>(bits));
  }

  __device__ int size_of(unsigned start) const {
    int word = static_cast<int>(start / 32);
    std::uint32_t bits = storage_.starts[word] & ~1U << start % 32;
#pragma unroll 1
    while (bits == 0) bits = storage_.starts[++word];
    return 32 * word + __ffs(static_cast<int>(bits)) - 1 - static_cast<int>(start);
  }

  __device__ int cost_of(int size, int length) const {
    return length > 0 ? Costs::kStart + steps_in(length) * costs_.of_step(size) : 0;
  }

  __device__ int cost_at(int i) const { return is_start(i) ? cost_of(size_of(i), storage_.lengths[i]) : 0; }

  // Each thread adds up the costs of a run of rows.
  __device__ void find_share() const {
    const int each = static_cast<int>(ceil_div<unsigned>(slab_.num_rows(), kThreads));
    const int first = thread() * each;
    int own = 0;
#pragma unroll 1
    for (int i = first; i < lesser(first + each, slab_.num_rows()); ++i) own += cost_at(i);
    const int through = Warp::inclusive_sum(own);
    if (Warp::lane() == Warp::kThreads - 1) storage_.warp_costs[Warp::index()] = through;
    __syncthreads();  // the warps' costs are written
    const int warp_cost = Warp::lane() < kThreads / Warp::kThreads ? storage_.warp_costs[Warp::lane()] : 0;
    const int total = Warp::sum(warp_cost);
    int before = Warp::sum(Warp::lane() < Warp::index() ? warp_cost : 0) + through - own;
    const int share = static_cast<int>(ceil_div<unsigned>(total, gridDim.x));
    const int begin = lesser(static_cast<int>(blockIdx.x) * share, total);
    if (begin == total ? thread() != 0 : begin < before || begin >= before + own) return;

    int i = first;
    if (begin == total) before = total;
#pragma unroll 1
    while (begin < total && each > 1 && before + cost_at(i) <= begin) before += cost_at(i++);
    storage_.first_row = i;
    storage_.first_cost = before;
    storage_.begin = begin;
    storage_.end = lesser(begin + share, total);
  }

  RowGroupsStorage& storage_;
  const RankSlab& slab_;
  Costs costs_;
  int row_ = 0;   // of the next group, counted from the slab's first
  int cost_ = 0;  // of the groups before it
};

}  // namespace kvsieve::gpu
