// How three warpgroups divide a group's products between them. The tensor cores work for one while the others sum their
// heads.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/hopper/operands.cuh"

namespace kvsieve::hopper {

inline constexpr int kGroupWarpgroups = 3;

// A full product has 128 columns, and a half one 64 if a row fits them.
template <int kHeads>
inline constexpr int kProductRows = 128 / kHeads;
template <int kHeads>
inline constexpr int kHalfProductRows = greater(kProductRows<kHeads> / 2, 1);

template <class Format, int kHeads>
union ProductQueries {
  QueryOperand<Format, kHeads, kProductRows<kHeads>> full;
  QueryOperand<Format, kHeads, kHalfProductRows<kHeads>> half;

  __device__ static bool is_full(int num_rows) {
    return kProductRows<kHeads> == 1 || num_rows > kHalfProductRows<kHeads>;
  }

  // By a warpgroup. The group's last row stands in for those past it.
  template <class Span>
  __device__ void load(const PagedParams& params, const Span& span, int first_member, int num_rows) {
    if (num_rows <= 0) return;
    const auto row_at = [&](int i) { return span.row_of(lesser(first_member + i, span.num_rows - 1)); };
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    if (is_full(num_rows)) return full.template load<kWarpgroupThreads>(params, row_at, thread);
    half.template load<kWarpgroupThreads>(params, row_at, thread);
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

// What a lane writes of a product with kRows rows: the scores of both its keys with four, and else that of own_key().
template <class Format, int kRows>
struct OwnScores {
  static constexpr bool kHasBothKeys = kRows == 4;

  __device__ static int first_key() { return kHasBothKeys ? first_key_of_lane() : own_key(); }

  // For the given one of the four lanes. With one row, two of them write each score.
  __device__ static int row(int lane = Warp::lane() % 4) { return static_cast<unsigned>(lane) * kRows / 4; }

  // The row has `room` keys from first_key() on. Calls seen(score) for what it writes.
  template <class Seen>
  __device__ static void write(float2 parts, float2 scales, float* address, int room, Seen seen) {
    const auto write_one = [&](int key, float score) {
      ptx::store_if(room > key, address + key, score);
      if (room > key) seen(score);
    };
    if constexpr (kHasBothKeys) {
      write_one(0, parts.x * scales.x);
      write_one(8, parts.y * scales.y);
    } else {
      write_one(0, HeadSum<Format, kRows>::total(parts) * scales.x);
    }
  }
};

// For FP8, each warpgroup has rows of its own, so that their weights stay in registers: reading them for every product
// takes a tenth longer. If one product holds all the rows, the warpgroups take the tiles in turn.
template <class Format, int kHeads>
class DealtRows {
  static constexpr int kRowsEach = kProductRows<kHeads>;
  static constexpr int kHalfRows = kHalfProductRows<kHeads>;

 public:
  static constexpr int kReleases = kGroupWarpgroups * kWarpgroupWarps;

  struct Storage {
    ProductQueries<Format, kHeads> queries[kGroupWarpgroups];
  };

  // Selection takes longer after larger groups. So with four rows a product, a prompt's groups have one. Other rows
  // find their keys in memory and not in L2, and are kept together. A q_indptr may be a prompt's, padded for a graph.
  KVSIEVE_HOST_DEVICE static int max_rows(const IndexerParams& params) {
    if (kRowsEach < 4) return kGroupWarpgroups * kRowsEach;
    const bool has_few_rows =
        params.num_rows > params.num_requests && params.num_rows <= std::int64_t{2 * kRowsEach} * params.num_requests;
    const bool is_prompt = params.is_flat() || (params.q_indptr.data != nullptr && !has_few_rows);
    return is_prompt ? kRowsEach : 2 * kRowsEach;
  }

  // Memory binds a tile for one product only when most blocks have such tiles, and then no split would be faster.
  static gpu::GroupCosts costs() {
    if (kRowsEach == 1) return {.four_tiles = {8, 17, 24}};
    if (kRowsEach == 4) return {.four_tiles = {10, 10, 16, 16, 28, 28, 34, 34, 46, 46, 48, 48}};
    return {.four_tiles = {5, 8, 14, 17, 23, 24}};
  }

  // Tells whether this lane wrote a score that must be computed again, which is never so.
  template <class Task>
  __device__ static bool run(const Task& task, Storage& storage) {
    const Duty duty = duty_of(task.warpgroup, Warp::from_lane(task.span.num_rows, 0));
    auto& queries = storage.queries[task.warpgroup];
    queries.load(task.params, task.span, duty.first_member, duty.num_rows);
    ptx::named_barrier_at<kWarpgroupThreads>(2 + task.warpgroup);
    if (duty.num_rows == 0 || task.begin_tile + duty.skipped_tiles >= task.end_tile) return false;
    if (queries.is_full(duty.num_rows)) {
      score(task, queries.full, duty);
    } else {
      score(task, queries.half, duty);
    }
    return false;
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
    const int halves = (num_rows + kHalfRows - 1) / kHalfRows;
    if (halves * kHalfRows == 2 * kRowsEach)
      return {warpgroup * kRowsEach, warpgroup < 2 ? kRowsEach : 0, 0, 1, warpgroup + 1};
    const int fulls = halves - kGroupWarpgroups;
    return {(warpgroup + lesser(warpgroup, fulls)) * kHalfRows, warpgroup < fulls ? kRowsEach : kHalfRows, 0, 1, 1};
  }

  template <class Keys, class Span, int kRows>
  __device__ static void score(const GroupTask<Keys, Span>& task, const QueryOperand<Format, kHeads, kRows>& query,
                               Duty duty) {
    using Own = OwnScores<Format, kRows>;
    constexpr int kColumns = kRows * kHeads;
    float4 weights[kColumns / 16];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) weights[i] = query.weights(16 * i);

    const int first_tile = task.begin_tile + duty.skipped_tiles;
    const int first_position = first_tile * kTileKeys + Own::first_key();
    const int num_keys = Warp::from_lane((task.end_tile - first_tile) * kTileKeys, 0);
    const int stride = duty.step * kTileKeys;
    const int member = duty.first_member + Own::row();
    const int own_keys = Warp::held((member < task.span.num_rows ? task.span.lengths[member] : 0) - first_position);
    float* const scores = Warp::held(task.target.row(member) + first_position);
    const HeldKeys held(task.keys, Own::first_key());
    const HeldOperand columns(query.columns_from(0));

    // A tile's last steps, and the wait for the next tile, go behind the start of a product.
    unsigned offset = 0;
    int room = 0;
    float2 parts{};
    float2 scales{};
    const auto finish_tile = [&] { Own::write(parts, scales, scores + offset, room, [](float) {}); };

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
      offset = done - stride;
      room = own_keys - static_cast<int>(offset);
      scales = {held.own.scale(current), Own::kHasBothKeys ? held.own.scale(current, 8) : 0.0F};
      if (!kWaitsFirst && done < num_keys) task.keys.wait_until_filled(cursor);
      finish_product(dots);
      task.keys.release(current, duty.releases);

      HeadSum<Format, kRows> sum;
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) sum.add(16 * i, dots + 8 * i, weights[i]);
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

  struct alignas(16) Target {
    float* scores;
    int length;  // 0 past the group's last row
  };

  struct Storage {
    Queries queries[kGroupWarpgroups];
    Target targets[kGroupWarpgroups * kRowsEach];
  };

  KVSIEVE_HOST_DEVICE static int max_rows(const IndexerParams& /*params*/) { return kGroupWarpgroups * kRowsEach; }

  static gpu::GroupCosts costs() {
    if (kRowsEach == 1) return {.four_tiles = {13, 21, 29}};
    if (kRowsEach == 4) return {.four_tiles = {16, 18, 24, 24, 34, 34, 40, 40, 50, 50, 56, 56}};
    return {.four_tiles = {10, 13, 18, 21, 26, 29}};
  }

  // Tells whether this lane wrote a score that is not finite.
  template <class Keys, class Span>
  __device__ static bool run(const GroupTask<Keys, Span>& task, Storage& storage) {
    const int num_rows = Warp::uniform(task.span.num_rows);
    const int first_member = task.warpgroup * kRowsEach;
    storage.queries[task.warpgroup].load(task.params, task.span, first_member, num_rows - first_member);
    if (const int member = gpu::Team::thread(); member < kGroupWarpgroups * kRowsEach) {
      storage.targets[member] = {task.target.row(member), member < num_rows ? task.span.lengths[member] : 0};
    }
    ptx::named_barrier<2, kGroupWarpgroups * kWarpgroupThreads>();

    const Fp4Reader<Keys> reader(task.keys);
    const int lane = Warp::held(Warp::lane() % 4);
    const HeldOperand columns(storage.queries[0].full.columns_from(0));
    const int full_products = Warp::uniform((num_rows + (kRowsEach - 1) / 2) / kRowsEach);
    const int first_tile = task.begin_tile + task.warpgroup;
    int first_position = Warp::held(first_tile * kTileKeys + first_key_of_lane());
    float probe = 0.0F;  // becomes NaN with such a score
    auto cursor = Keys::Cursor::after(task.tiles_done + task.warpgroup);
#pragma unroll 1
    for (int left = Warp::uniform(task.end_tile - first_tile); left > 0; left -= kGroupWarpgroups) {
      task.keys.wait_until_filled(cursor);
      const UnpackedKeys keys = reader.unpack(cursor);
      task.keys.release(cursor, 1);
      cursor.advance(kGroupWarpgroups);
      const float2 factors{gpu::Fp4Scales::factor(keys.tops[0]), gpu::Fp4Scales::factor(keys.tops[1])};

      const auto score_rows = [&]<int kRows>(const QueryOperand<Format, kHeads, kRows>& query, int product) {
        using Own = OwnScores<Format, kRows>;
        float dots[kRows * kHeads / 2];
        start_product(dots, keys.values, columns.shifted<sizeof(Queries)>(product));
        const Target target = storage.targets[product * kRowsEach + Own::row(lane)];
        finish_product(dots);

        HeadSum<Format, kRows> sum;
#pragma unroll
        for (int i = 0; i < kRows * kHeads / 16; ++i) sum.add(16 * i, dots + 8 * i, query.weights(16 * i, lane));
        const bool begins_with_second = !Own::kHasBothKeys && (lane & 1) != 0;
        const int position = first_position + (begins_with_second ? 8 : 0);
        Own::write(sum.parts(), {begins_with_second ? factors.y : factors.x, factors.y}, target.scores + position,
                   target.length - position, [&](float score) { probe = fmaf(score, 0.0F, probe); });
      };

      int product = 0;
#pragma unroll 1
      for (; product < full_products; ++product) score_rows(storage.queries[product].full, product);
      if (kRowsEach > 1 && product * kRowsEach < num_rows) score_rows(storage.queries[product].half, product);
      first_position += kGroupWarpgroups * kTileKeys;
    }
    return probe != 0.0F;
  }
};

}  // namespace kvsieve::hopper
