// A ring of key tiles in shared memory, filled by up to four warps and drained by warpgroups.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/hopper/key_source.cuh"
#include "indexer/params.h"
#include "select/sizes.h"

namespace kvsieve::hopper {

using gpu::kTileKeys;
using gpu::Warp;

// A stretch of one table line. The loading warps take its tiles in turn, so each begins with another.
struct TileRun {
  TableLine line;
  int begin_tile;
  int end_tile;
  int step;           // the number of loading warps
  int end_position;   // nothing from here on is looked up
  bool is_read_once;  // so that the keys need not stay in L2
};

// The number of warpgroups that take the stages in turn, and of loading warps, must divide kStages: each then sees
// every phase of its own.
template <class Format, int kStages>
class KeyPipeline {
  static constexpr int kValueBytes = Format::kValueBytes;
  using Route = KeySource::Route;

 public:
  static constexpr int kTileBytes = kTileKeys * kValueBytes;

  struct Storage {
    alignas(kOperandAlignment) std::uint8_t values[kStages][kTileBytes];  // swizzled unless FP4
    float scales[kStages][kTileKeys];
    int box_slots[kStages][kTileKeys];  // each box's first slot, or -1 if it is unseen and holds stale bytes
    ptx::MemoryBarrier filled[kStages];
    ptx::WarpBarrier drained[kStages];
  };

  using Cursor = ptx::RingCursor<kStages>;

  __device__ KeyPipeline(Storage& storage, const PagedParams& params, const KeySource& source)
      : storage_(storage), params_(params), source_(source) {}

  // By all threads. The block must sync before it uses the ring. A stage is free again after this many releases.
  __device__ void init(int releases) {
    // A warp initialises barriers one after another, so they are spread over the warps.
    if (Warp::lane() != 0) return;
#pragma unroll
    for (int first = 0; first < kStages; first += kInitWarps) {
      if (Warp::index() >= lesser(kInitWarps, kStages - first)) break;
      const int arrivals = copies_words() ? Warp::kThreads : kTileKeys >> source_.box_shift;
      storage_.filled[first + Warp::index()].init(arrivals);
      storage_.drained[first + Warp::index()].init(releases);
    }
    if (Warp::index() < kInitWarps) ptx::fence_barrier_init();
    if (Warp::index() == kInitWarps && !copies_words()) ptx::prefetch_tensor_map(&source_.values);
  }

  __device__ bool copies_words() const { return source_.route == Route::kWords; }

  // By a loading warp. Tells whether this lane met an unseen key before the run's end.
  __device__ bool fill(const TileRun& run, Cursor& cursor) {
    if (source_.route == Route::kPages) return fill_from_pages(run, cursor);
    if (run.line.first_key >= 0 && source_.route == Route::kFlat) {
      fill_from_flat(run, cursor);
      return false;
    }
    return fill_by_words(run, cursor);
  }

  __device__ void wait_until_filled(Cursor cursor) const { storage_.filled[cursor.stage].wait(cursor.parity); }

  __device__ const std::uint8_t* values(Cursor cursor) const { return storage_.values[cursor.stage]; }

  // One key's place in every stage.
  struct KeyView {
    const Storage& storage;
    int scale_byte;
    int box_byte;

    // Its own, or that of the key so many further on.
    __device__ float scale(Cursor cursor, int further = 0) const {
      return at(storage.scales[cursor.stage] + further, scale_byte);
    }

    // The same for all of a key's box, and negative if it is unseen.
    __device__ int box_slot(Cursor cursor) const { return at(storage.box_slots[cursor.stage], box_byte); }

    template <class T>
    __device__ static T at(const T* array, int byte) {
      return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(array) + byte);
    }
  };

  // With kIsHeld, a hot loop keeps the offsets in registers.
  template <bool kIsHeld = false>
  __device__ KeyView view(int key) const {
    const auto byte_of = [](int index) { return kIsHeld ? Warp::held(4 * index) : 4 * index; };
    return {storage_, byte_of(key), byte_of(key >> source_.box_shift)};
  }

  // -1 for an unseen key.
  __device__ int slot(int box_slot, int key) const {
    return box_slot < 0 ? -1 : box_slot + (key & ((1 << source_.box_shift) - 1));
  }

  // By each warp that drains the tile, when it has read all that it needs.
  __device__ void release(Cursor cursor, int count) const { storage_.drained[cursor.stage].arrive(count); }

 private:
  static constexpr int kInitWarps = 12;

  __device__ RawIndex page_at(const TileRun& run, int position) const {
    return position < run.end_position ? run.line.page(params_.cache, position) : no_page();
  }

  __device__ static std::uint64_t cache_policy(const TileRun& run) {
    return run.is_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  }

  __device__ void wait_until_drained(Cursor cursor) const {
    storage_.drained[cursor.stage].wait(cursor.parity ^ 1);
    __syncwarp();  // every lane has seen this phase end before the next one can
  }

  // Each lane looks one box up, a batch ahead, and copies it when its tile's turn comes.
  __device__ bool fill_from_pages(const TileRun& run, Cursor& cursor) {
    const PagedCache& cache = params_.cache;
    const std::uint64_t policy = cache_policy(run);
    const int box_keys = 1 << source_.box_shift;
    const int batch_tiles = Warp::kThreads * box_keys / kTileKeys * run.step;
    const int own_tile = Warp::lane() * box_keys / kTileKeys * run.step;
    const int own_key = Warp::lane() * box_keys % kTileKeys;

    int position = (run.begin_tile + own_tile) * kTileKeys + own_key;
    RawIndex page = page_at(run, position);
    bool met_unseen = false;
#pragma unroll 1
    for (int first = run.begin_tile; first < run.end_tile; first += batch_tiles) {
      const int slot = slot_on(page, cache, position);
      met_unseen |= slot < 0 && position < run.end_position;
      position += batch_tiles * kTileKeys;
      page = page_at(run, position);
      const std::uint8_t* values = cache.values(slot);
      const float* scales = cache.scale(slot);
      const int stop = lesser(batch_tiles, run.end_tile - first);
#pragma unroll 1
      for (int tile = 0; tile < stop; tile += run.step, cursor.advance(run.step)) {
        wait_until_drained(cursor);
        if (tile != own_tile) continue;
        ptx::MemoryBarrier& filled = storage_.filled[cursor.stage];
        storage_.box_slots[cursor.stage][own_key >> source_.box_shift] = slot;
        filled.arrive_expecting(slot >= 0 ? box_keys * (kValueBytes + kScaleBytes) : 0);
        if (slot < 0) continue;
        void* target = &storage_.values[cursor.stage][own_key * kValueBytes];
        if constexpr (Format::kHasNibbles) {
          ptx::bulk_copy(target, values, box_keys * kValueBytes, filled, policy);
        } else {
          ptx::tensor_copy_3d(target, &source_.values, 0, cache.offset_of(slot), cache.page_of(slot), filled, policy);
        }
        ptx::bulk_copy(&storage_.scales[cursor.stage][own_key], scales, box_keys * kScaleBytes, filled, policy);
      }
    }
    return met_unseen;
  }

  // The copy engine fills in zeros for keys past the last.
  __device__ void fill_from_flat(const TileRun& run, Cursor& cursor) {
    const PagedCache& cache = params_.cache;
    const std::uint64_t policy = cache_policy(run);
    const bool scales_are_aligned = cache.scales_stride_bytes == kScaleBytes &&
                                    reinterpret_cast<std::uintptr_t>(cache.scale(run.line.first_key)) % 16 == 0;
#pragma unroll 1
    for (int tile = run.begin_tile; tile < run.end_tile; tile += run.step, cursor.advance(run.step)) {
      const int first_slot = run.line.first_key + tile * kTileKeys;
      const int num_keys = run.end_position - tile * kTileKeys;
      const bool in_bulk = scales_are_aligned && num_keys >= kTileKeys;
      ptx::MemoryBarrier& filled = storage_.filled[cursor.stage];
      float* scales = storage_.scales[cursor.stage];
      wait_until_drained(cursor);
      if (!in_bulk) {
        for (int key = Warp::lane(); key < lesser(num_keys, kTileKeys); key += Warp::kThreads) {
          ptx::copy_async<kScaleBytes>(scales + key, cache.scale(first_slot + key));
        }
        filled.track_copies();
        __syncwarp();  // the phase cannot end before every lane holds it open
      }
      if (Warp::lane() != 0) continue;
      storage_.box_slots[cursor.stage][0] = first_slot;
      filled.arrive_expecting(kTileKeys * (kValueBytes + (in_bulk ? kScaleBytes : 0)));
      ptx::tensor_copy_3d(storage_.values[cursor.stage], &source_.values, 0, 0, first_slot, filled, policy);
      if (in_bulk) ptx::bulk_copy(scales, cache.scale(first_slot), kTileKeys * kScaleBytes, filled, policy);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();  // a thread must not exit with copies in flight
  }

  // Each lane looks one key up, a batch ahead, and the warp copies one key's words at a time. A tile lands while the
  // next is asked for.
  __device__ bool fill_by_words(const TileRun& run, Cursor& cursor) {
    int landing = -1;
    const auto hand_over = [&] {
      if (landing < 0) return;
      ptx::fence_async_proxy();  // the tensor cores read them next
      storage_.filled[landing].arrive();
    };
    int position = run.begin_tile * kTileKeys + Warp::lane();
    RawIndex page = page_at(run, position);
    bool met_unseen = false;
#pragma unroll 1
    for (int tile = run.begin_tile; tile < run.end_tile; tile += run.step, cursor.advance(run.step)) {
      wait_until_drained(cursor);
#pragma unroll 1
      for (int first_key = 0; first_key < kTileKeys; first_key += Warp::kThreads) {
        const int slot = slot_on(page, params_.cache, position);
        met_unseen |= slot < 0 && position < run.end_position;
        position += first_key == 0 ? Warp::kThreads : run.step * kTileKeys - Warp::kThreads;
        page = page_at(run, position);
        copy_words(cursor.stage, first_key, slot);
      }
      ptx::commit_copies();
      ptx::wait_copies<1>();
      hand_over();
      landing = cursor.stage;
    }
    ptx::wait_copies<0>();
    hand_over();
    return met_unseen;
  }

  // Lane l brings the slot of key first_key + l.
  __device__ void copy_words(int stage, int first_key, int slot) {
    storage_.box_slots[stage][first_key + Warp::lane()] = slot;
    if (slot >= 0) ptx::copy_async<4>(&storage_.scales[stage][first_key + Warp::lane()], params_.cache.scale(slot));
    const auto own = slot >= 0 ? reinterpret_cast<std::uintptr_t>(params_.cache.values(slot)) : 0;
    const int byte = 4 * Warp::lane();
    const int source_byte = byte / kChunkBytes * params_.cache.chunk_stride() + byte % kChunkBytes;
#pragma unroll 8
    for (int key = first_key; key < first_key + Warp::kThreads; ++key) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(Warp::from_lane(own, key % Warp::kThreads));
      const int offset = Format::kHasNibbles ? key * kValueBytes + byte : swizzled_offset(key, byte);
      if (source != nullptr && byte < kValueBytes)
        ptx::copy_async<4>(&storage_.values[stage][offset], source + source_byte);
    }
  }

  Storage& storage_;
  const PagedParams& params_;
  const KeySource& source_;
};

}  // namespace kvsieve::hopper
