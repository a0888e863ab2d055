// How three warpgroups divide a group's products between them. The tensor cores work for one while the others sum their
// heads.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/hopper/operands.cuh"

namespace kvsieve::hopper {

inline constexpr int kGroupWarpgroups = 3;

// A product has two rows, or one above 64 heads.
template <int kHeads>
inline constexpr int kProductRows = kHeads > 64 ? 1 : 2;

template <class Format, int kHeads>
union ProductQueries {
  QueryOperand<Format, kHeads, kProductRows<kHeads>> full;
  QueryOperand<Format, kHeads, 1> single;

  // By a warpgroup.
  template <class Span>
  __device__ void load(const PagedParams& params, const Span& span, int first_member, int num_rows) {
    const auto row_at = [&](int i) { return span.row_of(first_member + i); };
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    if (num_rows >= kProductRows<kHeads>) {
      full.template load<kWarpgroupThreads>(params, row_at, thread);
    } else if (num_rows > 0) {
      single.template load<kWarpgroupThreads>(params, row_at, thread);
    }
  }
};

// What a warpgroup is asked for.
template <class Keys, class Span>
struct GroupTask {
  const IndexerParams& params;
  const Keys& keys;
  const Span& span;
  OutputRows<float> target;
  int warpgroup;
  int begin_tile;
  int end_tile;
  int tiles_done;  // by the ring, before these
};

// Which of a product's rows this lane answers for. With a single row, lanes that get 1 answer for none.
__device__ __forceinline__ int own_product_row() { return Warp::lane() / 2 % 2; }

// For FP8, each warpgroup has rows of its own, so that their weights stay in registers: reading them for every product
// takes a tenth longer. If one product holds all the rows, the warpgroups take the tiles in turn.
template <class Format, int kHeads>
class DealtRows {
  static constexpr int kRowsEach = kProductRows<kHeads>;

 public:
  static constexpr int kReleases = kGroupWarpgroups * kWarpgroupWarps;

  // Memory binds a tile for one product only when most blocks have such tiles, and then no split would be faster.
  static gpu::GroupCosts costs() {
    if (kRowsEach == 1) return {.max_rows = 3, .four_tiles = {8, 17, 24}};
    return {.max_rows = 6, .four_tiles = {5, 8, 14, 17, 23, 24}};
  }

  template <class Task>
  __device__ static void run(const Task& task, ProductQueries<Format, kHeads>* all_queries) {
    const Duty duty = duty_of(task.warpgroup, Warp::from_lane(task.span.num_rows, 0));
    auto& queries = all_queries[task.warpgroup];
    queries.load(task.params, task.span, duty.first_member, duty.num_rows);
    ptx::named_barrier_at<kWarpgroupThreads>(2 + task.warpgroup);
    if (duty.num_rows == 0 || task.begin_tile + duty.skipped_tiles >= task.end_tile) return;
    if (kRowsEach == 1 || duty.num_rows == kRowsEach) return score(task, queries.full, duty);
    score(task, queries.single, duty);
  }

 private:
  struct Duty {
    int first_member;
    int num_rows;
    int skipped_tiles;
    int step;      // between its tiles
    int releases;  // its own, and those of the warpgroups that leave the tile out
  };

  // Two full products are faster than one and two halves.
  __device__ static Duty duty_of(int warpgroup, int num_rows) {
    if (num_rows <= kRowsEach) return {0, num_rows, warpgroup, kGroupWarpgroups, kGroupWarpgroups};
    if (num_rows == 2 * kRowsEach) return {warpgroup * kRowsEach, warpgroup < 2 ? kRowsEach : 0, 0, 1, warpgroup + 1};
    const int pairs = num_rows - kGroupWarpgroups;
    return {warpgroup + lesser(warpgroup, pairs), warpgroup < pairs ? 2 : 1, 0, 1, 1};
  }

  template <class Keys, class Span, int kRows>
  __device__ static void score(const GroupTask<Keys, Span>& task, const QueryOperand<Format, kHeads, kRows>& query,
                               Duty duty) {
    using Sum = HeadSum<Format, kRows>;
    constexpr int kColumns = kRows * kHeads;
    float4 weights[kColumns / 16];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) weights[i] = query.weights(16 * i);

    const int first_tile = task.begin_tile + duty.skipped_tiles;
    const int first_position = first_tile * kTileKeys + own_key();
    const int member = duty.first_member + own_product_row() % kRows;
    const int own_length = own_product_row() < kRows ? task.span.lengths[member] : 0;
    const unsigned own_keys = Warp::held(greater(own_length - first_position, 0));
    float* const scores = Warp::held(task.target.row(member) + first_position);
    const int num_keys = Warp::from_lane((task.end_tile - first_tile) * kTileKeys, 0);
    const int stride = duty.step * kTileKeys;
    const HeldKeys held(task.keys);
    const HeldOperand columns(query.columns_from(0));

    // A tile's last steps, and the wait for the next tile, go behind the start of a product.
    unsigned offset = -stride;
    float2 parts{};
    float scale = 0.0F;
    int slot = -1;
    const auto finish_tile = [&] {
      const float score = Sum::total(parts) * scale;
      ptx::store_if(offset < own_keys, scores + offset, slot >= 0 ? score : -INFINITY);
      offset += stride;
    };

    // The compiler puts what comes before the wait between a product's steps, which delays a wide one.
    constexpr bool kWaitsFirst = kColumns > 64;
    auto cursor = Keys::Cursor::after(task.tiles_done + duty.skipped_tiles);
    task.keys.wait_until_filled(cursor);
#pragma unroll 1
    for (int done = 0; done < num_keys;) {
      const auto current = cursor;
      float dots[kColumns / 2];
      start_product(dots, held.values(current), columns);
      done += stride;
      cursor.advance(duty.step);
      if (kWaitsFirst && done < num_keys) task.keys.wait_until_filled(cursor);
      finish_tile();
      scale = held.own.scale(current);
      slot = held.own.box_slot(current);
      if (!kWaitsFirst && done < num_keys) task.keys.wait_until_filled(cursor);
      finish_product(dots);
      task.keys.release(current, duty.releases);

      Sum sum;
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) sum.add(dots + 8 * i, weights[i]);
      parts = sum.parts();
    }
    finish_tile();
  }
};

// For FP4, the warpgroups take the tiles in turn, so that each is unpacked once for all the rows.
template <class Format, int kHeads>
class DealtTiles {
  static constexpr int kRowsEach = kProductRows<kHeads>;
  using Queries = ProductQueries<Format, kHeads>;

 public:
  static constexpr int kReleases = kWarpgroupWarps;

  static gpu::GroupCosts costs() {
    if (kRowsEach == 1) return {.max_rows = 3, .four_tiles = {13, 21, 29}};
    return {.max_rows = 6, .four_tiles = {10, 13, 18, 21, 26, 29}};
  }

  template <class Keys, class Span>
  __device__ static void run(const GroupTask<Keys, Span>& task, Queries* queries) {
    const int num_rows = Warp::from_lane(task.span.num_rows, 0);
    const int first_member = task.warpgroup * kRowsEach;
    queries[task.warpgroup].load(task.params, task.span, first_member, num_rows - first_member);
    ptx::named_barrier<2, kGroupWarpgroups * kWarpgroupThreads>();

    const HeldKeys held(task.keys);
    const HeldOperand columns(queries[0].full.columns_from(0));
    const int end_tile = Warp::from_lane(task.end_tile, 0);
    auto cursor = Keys::Cursor::after(task.tiles_done + task.warpgroup);
#pragma unroll 1
    for (int tile = Warp::from_lane(task.begin_tile, 0) + task.warpgroup; tile < end_tile; tile += kGroupWarpgroups) {
      task.keys.wait_until_filled(cursor);
      const KeyOperand<Format> keys(task.keys, cursor, held);
      const int slot = task.keys.slot(cursor, own_key());
      task.keys.release(cursor, 1);
      cursor.advance(kGroupWarpgroups);

      const int position = tile * kTileKeys + own_key();
      const auto score_rows = [&]<int kRows>(const QueryOperand<Format, kHeads, kRows>& query, int product) {
        float dots[kRows * kHeads / 2];
        start_product(dots, keys.values, columns.shifted<sizeof(Queries)>(product));
        const int member = product * kRowsEach + own_product_row() % kRows;
        const bool is_within = own_product_row() < kRows && position < task.span.lengths[member];
        float* const address = task.target.row(member) + position;
        finish_product(dots);

        HeadSum<Format, kRows> sum;
#pragma unroll
        for (int i = 0; i < kRows * kHeads / 16; ++i) sum.add(dots + 8 * i, query.weights(16 * i));
        const float score = gpu::settle_fp4_score(task.params, task.span.row_of(member), is_within ? slot : -1,
                                                  sum.total(sum.parts()) * keys.scale);
        ptx::store_if(is_within, address, slot >= 0 ? score : -INFINITY);
      };

      int product = 0;
#pragma unroll 1
      for (; product < num_rows / kRowsEach; ++product) score_rows(queries[product].full, product);
      if (num_rows % kRowsEach != 0) score_rows(queries[product].single, product);
    }
  }
};

}  // namespace kvsieve::hopper
