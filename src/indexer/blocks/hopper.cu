// Block maxima with wgmma.
//
// One warpgroup copies blocks of keys into a ring, and runs ahead from one group of rows to the next. The team's four
// hold the group's queries in registers, as the product's rows, so that a maximum runs within each lane. They share a
// large group's queries, and a small group's blocks.
#include <cuda_bf16.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/card.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/blocks/maxima.h"
#include "indexer/blocks/queries.cuh"
#include "indexer/ranks/row_groups.cuh"

namespace kvsieve::hopper {
namespace {

using gpu::GroupPart;
using gpu::Team;
using gpu::Warp;

constexpr int kThreads = Team::kThreads + kWarpgroupThreads;
constexpr int kWarpgroups = Team::kWarps / kWarpgroupWarps;
constexpr int kBlockKeys = 1 << kMaximaBlockShift;
constexpr int kProductKeys = 64;
constexpr int kTileQueries = 64;
constexpr int kRowBytes = 128;  // of an operand

template <bool kIsBfloat16>
struct Shape {
  static constexpr int kKeyRows = kIsBfloat16 ? 2 : 1;  // a key's rows in the ring
  static constexpr int kTiles = 2 / kKeyRows;           // of queries, in each warpgroup
  static constexpr int kStages = 12 / kKeyRows;
};

template <bool kIsBfloat16>
struct Storage {
  static constexpr int kStages = Shape<kIsBfloat16>::kStages;
  using Cursor = ptx::RingCursor<kStages>;

  alignas(kOperandAlignment) std::uint8_t keys[kStages][Shape<kIsBfloat16>::kKeyRows][kBlockKeys * kRowBytes];
  alignas(16) std::uint32_t seen[kStages][kWarpgroupWarps];  // a bit for each key. The others hold anything.
  ptx::MemoryBarrier filled[kStages];
  ptx::WarpBarrier drained[kStages];
  gpu::RowGroupsStorage groups;
};

// In the time of one tile's products with a block. Reading the block takes that of three.
template <bool kIsBfloat16>
struct Costs {
  static constexpr int kStart = 6;

  const PagedParams& params;

  __device__ static int step_shift() { return kMaximaBlockShift; }
  __device__ int max_rows() const {
    return kWarpgroups * Shape<kIsBfloat16>::kTiles * kTileQueries >> (32 - __clz(params.num_heads - 1));
  }
  __device__ int of_step(int num_rows) const { return greater(ceil_div(num_rows * params.num_heads, kTileQueries), 3); }
};

// Each thread looks up one key of every block, and its warp copies its 32.
template <bool kIsBfloat16>
class Loader {
 public:
  __device__ Loader(Storage<kIsBfloat16>& storage, const BlockMaxima& maxima) : storage_(storage), maxima_(maxima) {}

  __device__ void load(const GroupPart& group) {
    const PagedCache& cache = maxima_.indexer.cache;
    const IndexArray line = maxima_.indexer.table[group.keys.line];
    const int end = lesser(group.end * kBlockKeys, group.keys.length);
    int position = group.begin * kBlockKeys + static_cast<int>(threadIdx.x % kWarpgroupThreads);
    RawIndex pages[kBatch];
    const auto look_up = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, position += kBlockKeys)
        pages[i] = line.raw_or(position < end, cache.granule_of(position), INT32_MAX);
    };
    look_up();
#pragma unroll 1
    for (int first = group.begin; first < group.end; first += kBatch) {
      int slots[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) slots[i] = slot_on(pages[i], cache, position - (kBatch - i) * kBlockKeys);
      look_up();
#pragma unroll 1
      for (int block = first; block < lesser(first + kBatch, group.end); ++block) {
        copy(slots[0]);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) slots[i - 1] = slots[i];
      }
    }
  }

 private:
  static constexpr int kBatch = 8;  // of blocks, which are looked up while the last ones are copied
  static constexpr int kKeyRows = Shape<kIsBfloat16>::kKeyRows;

  __device__ void copy(int slot) {
    const PagedCache& cache = maxima_.indexer.cache;
    const int warp = Warp::index() % kWarpgroupWarps;
    const std::uint32_t seen = __ballot_sync(Warp::kAll, slot >= 0);
    const auto own = reinterpret_cast<std::uintptr_t>(maxima_.format.values(cache, greater(slot, 0)));
    ptx::MemoryBarrier& filled = storage_.filled[cursor_.stage];
    storage_.drained[cursor_.stage].wait(cursor_.parity ^ 1);
    if (Warp::lane() == 0) storage_.seen[cursor_.stage][warp] = seen;
    const int byte = Warp::lane() % 8 * kChunkBytes;
#pragma unroll
    for (int first = 0; first < Warp::kThreads; first += 4) {
      const int key = first + Warp::lane() / 8;
      const auto* values = reinterpret_cast<const std::uint8_t*>(Warp::from_lane(own, key)) + byte;
#pragma unroll
      for (int row = 0; row < kKeyRows; ++row) {
        ptx::copy_async_or_zero(storage_.keys[cursor_.stage][row] + swizzled_offset(Warp::kThreads * warp + key, byte),
                                values + row * kRowBytes, (seen >> key & 1U) != 0);
      }
    }
    filled.track_copies();
    __syncwarp();  // the phase cannot end before every lane holds it open
    if (Warp::lane() == 0) filled.arrive();
    cursor_.advance();
  }

  Storage<kIsBfloat16>& storage_;
  const BlockMaxima& maxima_;
  typename Storage<kIsBfloat16>::Cursor cursor_;
};

// A warpgroup's 64 queries. Each lane has two of them, and shares those with three neighbours.
template <bool kIsBfloat16>
class QueryTile {
 public:
  __device__ void load(const PagedParams& params, const GroupPart& group, int first) {
    const gpu::GroupQuery upper(params, group, first + own_query());
    const gpu::GroupQuery lower(params, group, first + own_query() + 8);
    const auto word = [](const gpu::GroupQuery& query, int byte) {
      return query.values != nullptr ? __ldca(reinterpret_cast<const unsigned*>(query.values + byte) + quarter()) : 0U;
    };
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      steps_[i] = {word(upper, 32 * i), word(lower, 32 * i), word(upper, 32 * i + 16), word(lower, 32 * i + 16)};
    lengths_[0] = upper.length;
    lengths_[1] = lower.length;
    shortest_ = __reduce_min_sync(Warp::kAll, lesser<unsigned>(upper.length - 1, lower.length - 1)) + 1;
  }

  // By the warpgroup. A lane that `keeps` the block's maxima holds them until it writes.
  __device__ void score(HeldOperand keys, const std::uint32_t* seen, bool are_all_seen, int block, bool keeps) {
    const bool is_plain = are_all_seen && (block + 1) * kBlockKeys - 1U <= shortest_ - 1U;
    float best[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int half = 0; half < kBlockKeys / kProductKeys; ++half) {
      float dots[kProductKeys / 2] = {};
      multiply(dots, keys.shifted<kProductKeys * kRowBytes>(half));
      float tops[2] = {top_of(dots, 0), top_of(dots, 1)};
      if (!is_plain || (kIsBfloat16 && __any_sync(Warp::kAll, fmaxf(tops[0], tops[1]) == INFINITY))) {
        leave_out(dots, seen + 2 * half, block * kBlockKeys + half * kProductKeys);
        tops[0] = top_of(dots, 0);
        tops[1] = top_of(dots, 1);
      }
      best[0] = fmaxf(best[0], tops[0]);
      best[1] = fmaxf(best[1], tops[1]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      best[i] = fmaxf(best[i], __shfl_xor_sync(Warp::kAll, best[i], 1));
      best[i] = fmaxf(best[i], __shfl_xor_sync(Warp::kAll, best[i], 2));
      if (keeps) kept_[i] = best[i];
    }
  }

  __device__ void write(const BlockMaxima& maxima, int first_list, int block) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int blocks = (lengths_[i] + kBlockKeys - 1) >> kMaximaBlockShift;
      ptx::store_if(block < blocks, maxima.slab.ranks_of(first_list + own_query() + 8 * i) + block,
                    maxima.picks.rank(block, blocks, kept_[i]));
    }
  }

  __device__ static int quarter() { return Warp::lane() % 4; }

 private:
  static constexpr int kSteps = Shape<kIsBfloat16>::kKeyRows * kProductSteps;
  using Dots = float[kProductKeys / 2];

  __device__ static int own_query() { return Warp::index() % kWarpgroupWarps * 16 + Warp::lane() / 4; }

  template <bool kAccumulate>
  __device__ void step(Dots& dots, HeldOperand keys, int i) const {
    const std::uint64_t operand = keys.shifted<kBlockKeys * kRowBytes>(i / kProductSteps).step(i % kProductSteps);
    if constexpr (kIsBfloat16) {
      wgmma_step<kAccumulate>(dots, steps_[i], operand, __nv_bfloat16{});
    } else {
      wgmma_step<kAccumulate>(dots, steps_[i], operand);
    }
  }

  __device__ void multiply(Dots& dots, HeldOperand keys) const {
    begin_steps();
    step<false>(dots, keys, 0);
#pragma unroll
    for (int i = 1; i < kSteps; ++i) step<true>(dots, keys, i);
    commit_steps();
    finish_product(dots);
  }

  // It leaves NaN out.
  __device__ static float top_of(const Dots& dots, int query) {
    float even = dots[2 * query];
    float odd = dots[2 * query + 1];
#pragma unroll
    for (int j = 1; j < kProductKeys / 8; ++j) {
      even = fmaxf(even, dots[4 * j + 2 * query]);
      odd = fmaxf(odd, dots[4 * j + 2 * query + 1]);
    }
    return fmaxf(even, odd);
  }

  // The keys that a query does not see, and products of +inf.
  __device__ void leave_out(Dots& dots, const std::uint32_t* seen, int position) const {
#pragma unroll
    for (int word = 0; word < kProductKeys / 32; ++word) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const std::uint32_t within = __funnelshift_lc(~0U, 0, greater(lengths_[i] - position - 32 * word, 0));
        const std::uint32_t bits = (seen[word] & within) >> 2 * quarter();
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          float& dot = dots[16 * word + j / 2 * 4 + 2 * i + j % 2];
          if ((bits >> (j / 2 * 8 + j % 2) & 1U) == 0 || (kIsBfloat16 && dot == INFINITY)) dot = -INFINITY;
        }
      }
    }
  }

  uint4 steps_[kSteps];
  int lengths_[2];
  unsigned shortest_;  // of the warp's queries, or 0 if it has none
  float kept_[2] = {};
};

// Every warp passes every stage, so none can take an earlier phase for its own. Four neighbouring lanes take turns to
// keep a block's maxima, and write them together.
template <bool kIsBfloat16>
__device__ void score_group(Storage<kIsBfloat16>& storage, const BlockMaxima& maxima, const GroupPart& group,
                            typename Storage<kIsBfloat16>::Cursor& cursor) {
  using Tile = QueryTile<kIsBfloat16>;
  constexpr int kTiles = Shape<kIsBfloat16>::kTiles;
  constexpr int kTileStride = kWarpgroups * kTileQueries;
  const int queries = group.num_rows * maxima.indexer.num_heads;
  const int stride = queries <= kTileQueries ? 4 : queries <= 2 * kTileQueries ? 2 : 1;  // between a warpgroup's blocks
  const int warpgroup = Warp::uniform_index() / kWarpgroupWarps;
  const int first = warpgroup / stride * kTileQueries;
  const int first_list = maxima.slab.list_of(group.first_row) + first;
  Tile tiles[kTiles];
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (t == 0 || first + t * kTileStride < queries) tiles[t].load(maxima.indexer, group, first + t * kTileStride);
  }

  const HeldOperand ring((SharedOperand(storage.keys)));
  int turn = 0;
#pragma unroll 1
  for (int block = group.begin; block < group.end; ++block, cursor.advance()) {
    storage.filled[cursor.stage].wait(cursor.parity);
    const bool scores = ((block ^ warpgroup) & (stride - 1)) == 0 && first < queries;
    if (scores) {
      ptx::fence_async_proxy();  // the tensor cores read what has landed
      const std::uint32_t* seen = storage.seen[cursor.stage];
      const bool are_all_seen = __all_sync(Warp::kAll, seen[Tile::quarter()] == ~0U);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        if (t > 0 && first + t * kTileStride >= queries) break;
        tiles[t].score(ring.shifted<sizeof(storage.keys[0])>(cursor.stage), seen, are_all_seen, block,
                       turn == Tile::quarter());
      }
    }
    storage.drained[cursor.stage].arrive();
    if (!scores || (++turn < 4 && block + stride < group.end)) continue;

    const int own_block = Tile::quarter() < turn ? block - (turn - 1 - Tile::quarter()) * stride : INT32_MAX;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (t == 0 || first + t * kTileStride < queries) tiles[t].write(maxima, first_list + t * kTileStride, own_block);
    }
    turn = 0;
  }
}

template <bool kIsBfloat16>
__global__ void __launch_bounds__(kThreads, 1) block_maxima_kernel(const __grid_constant__ BlockMaxima maxima) {
  auto& storage = gpu::dynamic_shared<Storage<kIsBfloat16>>();
  if (Warp::lane() == 0 && Warp::index() < Shape<kIsBfloat16>::kStages) {
    storage.filled[Warp::index()].init(kWarpgroupWarps);
    storage.drained[Warp::index()].init(Team::kWarps);
  }
  gpu::wait_for_earlier_kernels(maxima);

  // Its syncs also publish the barriers.
  gpu::RowGroups<kThreads, Costs<kIsBfloat16>> groups(storage.groups, maxima.slab, {maxima.indexer});
  groups.plan([&](int row, bool is_own) { return gpu::describe_row(maxima, row, is_own); });

  GroupPart group;
  if (Warp::uniform_index() >= Team::kWarps) {
    Loader<kIsBfloat16> loader(storage, maxima);
    while (groups.next(group)) loader.load(group);
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  } else {
    typename Storage<kIsBfloat16>::Cursor cursor;
    while (groups.next(group)) score_group(storage, maxima, group, cursor);
  }
}

template <bool kIsBfloat16>
void launch(const BlockMaxima& maxima, const Context& context) {
  constexpr std::size_t kBytes = sizeof(Storage<kIsBfloat16>);
  static_assert(kBytes <= 227 * 1024);
  const gpu::DeviceFacts& device = gpu::current_device_facts();
  const gpu::LaunchShape shape{gpu::Card(device, context.max_sms).sms, kThreads, kBytes};
  gpu::launch_dependent<block_maxima_kernel<kIsBfloat16>, kBytes>(device, shape, context.stream, maxima);
}

}  // namespace

void write_maxima(const BlockMaxima& maxima, const Context& context) {
  (maxima.format.is_bfloat16 ? launch<true> : launch<false>)(maxima, context);
}

}  // namespace kvsieve::hopper
