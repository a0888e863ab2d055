// A ring of key tiles in shared memory, filled by one warp and drained by the team's warpgroups.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "common/ptx_sm90.cuh"
#include "common/team.cuh"
#include "indexer/gpu/schedule.cuh"
#include "indexer/hopper/wgmma.cuh"
#include "indexer/params.h"

namespace kvsieve::hopper {

using gpu::kTileKeys;
using gpu::RowSpan;
using gpu::Warp;

// A tile is loaded in boxes: runs of keys that share a page. Boxes of one key are copied word by word, which serves
// small pages and caches that are not aligned for the copy engine.
struct KeySource {
  CUtensorMap values;
  int box_shift;
};

KeySource make_key_source(const PagedCache& cache);

class KeyPipeline {
 public:
  static constexpr int kStages = 12;
  static constexpr int kWarpsPerTile = 4;

  struct Storage {
    alignas(kOperandAlignment) std::uint8_t values[kStages][kTileKeys * kHeadDim];
    float scales[kStages][kTileKeys];
    int box_slots[kStages][kTileKeys];  // each box's first slot, or -1 if it is unseen and holds stale bytes
    ptx::MemoryBarrier filled[kStages];
    ptx::MemoryBarrier drained[kStages];
  };

  // A place in the ring.
  struct Cursor {
    int stage = 0;
    int parity = 0;

    __device__ void advance(int steps) {
      stage += steps;
      if (stage >= kStages) {
        stage -= kStages;
        parity ^= 1;
      }
    }
  };

  __device__ KeyPipeline(Storage& storage, const IndexerParams& params, const KeySource& source)
      : storage_(storage), params_(params), source_(source) {}

  // By all threads. The block must sync before it uses the ring.
  __device__ void init() {
    // A warp initialises barriers one after another, so each takes only one stage's.
    static_assert(kStages <= gpu::Team::kWarps);
    if (Warp::lane() != 0) return;
    if (Warp::index() < kStages) {
      storage_.filled[Warp::index()].init(copies_words() ? Warp::kThreads : kTileKeys >> source_.box_shift);
      storage_.drained[Warp::index()].init(kWarpsPerTile);
      ptx::fence_barrier_init();
    } else if (Warp::index() == gpu::Team::kWarps && !copies_words()) {
      ptx::prefetch_tensor_map(&source_.values);
    }
  }

  // By the loading warp.
  __device__ void fill(gpu::Share& share) {
    Cursor cursor;
    while (true) {
      const RowSpan span = share.next();
      if (span.empty()) return;
      const TableLine line = params_.table_line(span.row);
      if (copies_words()) {
        fill_by_words(span, line, cursor);
      } else {
        fill_by_boxes(span, line, cursor);
      }
    }
  }

  __device__ void wait_until_filled(Cursor cursor) const {
    storage_.filled[cursor.stage].wait(cursor.parity);
    if (copies_words()) ptx::fence_async_proxy();  // ordinary copies wrote what the tensor cores read next
  }

  __device__ const void* values(Cursor cursor) const { return storage_.values[cursor.stage]; }
  __device__ float scale(Cursor cursor, int key) const { return storage_.scales[cursor.stage][key]; }

  __device__ int slot(Cursor cursor, int key) const {
    // -1 stays -1, and a box's first slot is a multiple of its size.
    return storage_.box_slots[cursor.stage][key >> source_.box_shift] | (key & ((1 << source_.box_shift) - 1));
  }

  // By each warp of the warpgroup, when it has read all that it needs of the tile.
  __device__ void release(Cursor cursor) const {
    __syncwarp();
    if (Warp::lane() == 0) storage_.drained[cursor.stage].arrive();
  }

 private:
  __device__ bool copies_words() const { return source_.box_shift == 0; }

  __device__ RawIndex page_at(const RowSpan& span, const TableLine& line, int position) const {
    return position < span.end_position() ? line.page(params_.cache, position) : no_page();
  }

  // Each lane looks one box up, a batch ahead, and copies it when its tile's turn comes.
  __device__ void fill_by_boxes(const RowSpan& span, const TableLine& line, Cursor& cursor) {
    const PagedCache& cache = params_.cache;
    const std::uint64_t policy = ptx::evict_first_policy();
    const int box_keys = 1 << source_.box_shift;
    const int batch_tiles = Warp::kThreads * box_keys / kTileKeys;
    const int own_tile = Warp::lane() * box_keys / kTileKeys;
    const int own_key = Warp::lane() * box_keys % kTileKeys;

    int position = (span.begin_tile + own_tile) * kTileKeys + own_key;
    RawIndex page = page_at(span, line, position);
#pragma unroll 1
    for (int first = span.begin_tile; first < span.end_tile; first += batch_tiles) {
      const int slot = slot_on(page, cache, position);
      position += batch_tiles * kTileKeys;
      page = page_at(span, line, position);
      const float* scales = cache.scale(slot);
#pragma unroll 1
      for (int tile = 0; tile < lesser(batch_tiles, span.end_tile - first); ++tile, cursor.advance(1)) {
        storage_.drained[cursor.stage].wait(cursor.parity ^ 1);
        __syncwarp();  // every lane has seen this phase end before the next one can
        if (tile == own_tile) {
          ptx::MemoryBarrier& filled = storage_.filled[cursor.stage];
          storage_.box_slots[cursor.stage][own_key >> source_.box_shift] = slot;
          filled.arrive_expecting(slot >= 0 ? box_keys * kFp8KeyBytes : 0);
          if (slot >= 0) {
            ptx::tensor_copy_3d(&storage_.values[cursor.stage][own_key * kHeadDim], &source_.values, 0,
                                cache.offset_of(slot), cache.page_of(slot), filled, policy);
            ptx::bulk_copy(&storage_.scales[cursor.stage][own_key], scales, box_keys * 4, filled, policy);
          }
        }
      }
    }
  }

  // Each lane looks one key up, a batch ahead, and the warp copies one key's 32 words at a time.
  __device__ void fill_by_words(const RowSpan& span, const TableLine& line, Cursor& cursor) {
    int position = span.begin_tile * kTileKeys + Warp::lane();
    RawIndex page = page_at(span, line, position);
#pragma unroll 1
    for (int tile = span.begin_tile; tile < span.end_tile; ++tile, cursor.advance(1)) {
      storage_.drained[cursor.stage].wait(cursor.parity ^ 1);
#pragma unroll 1
      for (int first_key = 0; first_key < kTileKeys; first_key += Warp::kThreads) {
        const int slot = slot_on(page, params_.cache, position);
        position += Warp::kThreads;
        page = page_at(span, line, position);
        copy_words(cursor.stage, first_key, slot);
      }
      storage_.filled[cursor.stage].track_copies();
      storage_.filled[cursor.stage].arrive();
    }
    // A thread must not exit with copies in flight.
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  // Lane l brings the slot of key first_key + l.
  __device__ void copy_words(int stage, int first_key, int slot) {
    storage_.box_slots[stage][first_key + Warp::lane()] = slot;
    if (slot >= 0) ptx::copy_async<4>(&storage_.scales[stage][first_key + Warp::lane()], params_.cache.scale(slot));
    const auto own = slot >= 0 ? reinterpret_cast<std::uintptr_t>(params_.cache.values(slot)) : 0;
#pragma unroll 8
    for (int key = 0; key < Warp::kThreads; ++key) {
      const auto* source = reinterpret_cast<const std::uint32_t*>(Warp::from_lane(own, key));
      void* target = &storage_.values[stage][swizzled_offset(first_key + key, 4 * Warp::lane())];
      if (source != nullptr) ptx::copy_async<4>(target, source + Warp::lane());
    }
  }

  Storage& storage_;
  const IndexerParams& params_;
  const KeySource& source_;
};

}  // namespace kvsieve::hopper
