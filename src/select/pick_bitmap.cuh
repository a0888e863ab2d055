// A bit for each score of a row, in shared memory. It puts picks that are found in any order into position order.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/selection.cuh"
#include "cuda/team.cuh"
#include "select/crew.cuh"
#include "select/score_chunks.cuh"

namespace kvsieve::gpu {

// A chunk's bits are a word for each lane, and their count. The warps of a crew have the chunks in turn.
struct PickBitmap {
  Crew crew;
  int chunks;
  std::uint32_t* words;
  int* counts;

  // By a whole warp.
  __device__ void set_chunk(int chunk, std::uint32_t word, int count) const {
    words[chunk * Warp::kThreads + Warp::lane()] = word;
    if (Warp::lane() == 0) counts[chunk] = count;
  }

  // By any thread, for a bit that is not set.
  __device__ void mark(int index) const {
    atomicOr(words + (index >> 5), 1U << (index & 31));
    atomicAdd(counts + static_cast<unsigned>(index) / kChunkScores, 1);
  }

  // Marks the first so many of another's bits.
  __device__ void mark_first(const PickBitmap& other, int wanted) const {
    other.for_own_words([&](int chunk, std::uint32_t word, int through) {
      if (through - __popc(word) >= wanted) word = 0;
      for (int excess = through - wanted; word != 0 && excess > 0; --excess) word ^= 1U << ptx::top_bit(word);
      words[chunk * Warp::kThreads + Warp::lane()] |= word;
      const int added = Warp::sum(__popc(word));
      if (Warp::lane() == 0) counts[chunk] += added;
    });
  }

  // Writes the set bits' indices plus `offset`, ascending.
  __device__ void write_indices(int* target, int offset) const {
    for_own_words([&](int chunk, std::uint32_t word, int through) {
      const int first = chunk * kChunkScores + offset;
      const int own_first = first + 32 * Warp::lane();
      if (const int most = __reduce_max_sync(Warp::kAll, __popc(word));
          most >= kMinUnrolledBits && most <= kMaxSparseBits) {
        int* place = target + through - __popc(word);
#pragma unroll
        for (int bit = 0; bit < 32; ++bit) {
          if ((word >> bit & 1U) != 0) *place++ = own_first + bit;
        }
        return;
      }
      for_each_set_bit(
          word, target + through, [&](int* place, int bit) { *place = own_first + bit; },
          [&](bool is_set, int* place, int index) {
            if (is_set) *place = first + index;
          });
    });
  }

 private:
  static constexpr int kMinUnrolledBits = 9;  // in a word, from which on testing every bit beats finding the set ones

  // Calls visit(chunk, word, the set bits up to that word's end).
  template <class Visit>
  __device__ void for_own_words(Visit visit) const {
    int before = 0;
#pragma unroll 1
    for (int chunk = crew.warp(); chunk < chunks; chunk += crew.warps()) {
      const std::uint32_t word = words[chunk * Warp::kThreads + Warp::lane()];
      before += Warp::sum(Warp::lane() < lesser(chunk, crew.warps()) ? counts[chunk - 1 - Warp::lane()] : 0);
      visit(chunk, word, before + Warp::inclusive_sum(__popc(word)));
    }
  }
};

}  // namespace kvsieve::gpu
