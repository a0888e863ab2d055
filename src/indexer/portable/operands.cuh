// The two sides of a float16 mma.sync product, which is exact for 8-bit values.
//
// A dot product allows any order of its terms if both sides use it, so keys go from global memory straight into the
// fragments, 16 neighbouring bytes to a lane. That leaves shared memory to the query and the candidate list.
#pragma once

#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "formats/e4m3.cuh"
#include "formats/widen.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/gpu/query.cuh"
#include "select/sizes.h"

namespace kvsieve::portable {

using gpu::Team;
using gpu::Warp;

// Eight heads.
template <int kDim>
struct HeadOctet {
  uint4 fragments[kDim / 32][Warp::kThreads];  // for two steps of 16 values each
  float2 weights[4];
};

KVSIEVE_HOST_DEVICE int octets_of(const PagedParams& params) { return (params.num_heads + 7) >> 3; }

// Whether the card widens these values itself. Otherwise integer instructions do, in another order and scale.
__device__ __forceinline__ bool is_converted(KeyFormat format) {
  return ptx::kConvertsE4m3 && !holds<E4m3Fnuz>(format);
}

// The team loads row_at(0), row_at(1) and so on, and must sync before they are used.
template <int kDim, class RowAt>
__device__ void load_queries(const PagedParams& params, RowAt row_at, int num_rows, HeadOctet<kDim>* octets) {
  constexpr int kChunksPerHead = kDim / 16;
  const bool has_nibbles = code_bits(params.cache.format) == 4;
  // Widened values are 2^-8 times their own. Queries are made 2^7 times theirs, the most that float16 holds.
  const auto pair = [&](std::uint32_t word, std::uint32_t widened) {
    if (has_nan(holds<E4m3Fnuz>(params.cache.format) ? fnuz_nan_flags(word) : nan_flags(word))) return 0x7fff7fffU;
    const __half2 gained = __hmul2(reinterpret_cast<const __half2&>(widened), __float2half2_rn(32768.0F));
    return reinterpret_cast<const std::uint32_t&>(gained);
  };
  const auto fragments = [&](std::uint32_t first, std::uint32_t second) {
    if (is_converted(params.cache.format)) {
      const uint2 front = ptx::widen_e4m3(first);
      const uint2 back = ptx::widen_e4m3(second);
      return uint4{front.x, front.y, back.x, back.y};
    }
    return uint4{pair(first, widen_even_bytes(first)), pair(first, widen_odd_bytes(first)),
                 pair(second, widen_even_bytes(second)), pair(second, widen_odd_bytes(second))};
  };

  // Four lanes share a key. Each holds 16 values of every run of 64, or for FP4 one scale block.
  const int chunk = Team::thread() % kChunksPerHead;
  const int quarter = has_nibbles ? chunk / 2 : chunk % 4;
  const int run = has_nibbles ? chunk % 2 : chunk / 4;
  const unsigned heads = 8 * octets_of(params);
#pragma unroll 1
  for (unsigned column = Team::thread() / kChunksPerHead; column < num_rows * heads;
       column += Team::kThreads / kChunksPerHead) {
    const int row = row_at(static_cast<int>(column / heads));
    const int head = static_cast<int>(column % heads);
    const uint4 words = gpu::load_query_chunk(params, has_nibbles, row, head, chunk);
    const float weight = gpu::load_query_weight(params, has_nibbles, row, head);
    HeadOctet<kDim>& octet = octets[column / 8];
    octet.fragments[2 * run][head % 8 * 4 + quarter] = fragments(words.x, words.y);
    octet.fragments[2 * run + 1][head % 8 * 4 + quarter] = fragments(words.z, words.w);
    if (chunk == 0) reinterpret_cast<float*>(octet.weights)[head % 8] = weight;
  }
}

constexpr KeyFormat e4m3_format(int dim) {
  const auto fits = [&]<class Format>(Format) { return Format::kDim == dim && Format::Code::kDType == E4m3::kDType; };
  return KeyFormats::find(fits).value_or(KeyFormat{});  // without one, no keys of this dimension are plain
}

struct KeyOptions {
  bool are_aligned;  // to 16 bytes
  bool are_plain;    // and E4M3, not preshuffled, and there are some

  static KeyOptions of(const PagedCache& cache) {
    const bool are_aligned =
        reinterpret_cast<std::uintptr_t>(cache.data) % 16 == 0 && cache.page_stride_bytes % 16 == 0;
    return {are_aligned, are_aligned && holds<E4m3>(cache.format) && !cache.preshuffled && cache.num_pages > 0};
  }
};

// A warp's 32 keys, as two fragments of 16 rows. Each lane answers for one, and four neighbours load theirs together.
// Plain keys get code of their own, without the branches for the others.
template <int kDim, bool kReadOnce, bool kIsPlain>
class KeyOperand {
 public:
  // Calls visit(position, slot, keys) for each position of these tiles, in whole warps of the team.
  template <class Visit>
  __device__ static void for_each(PagedCache cache, KeyOptions options, const TableLine& line, int begin_tile,
                                  int end_tile, int end_position, Visit visit) {
    if constexpr (kIsPlain) {
      cache.format = kPlainFormat;
      cache.preshuffled = false;
      options.are_aligned = true;
    }
    const auto page_at = [&](int position) { return position < end_position ? line.page(cache, position) : no_page(); };
    const int own_key = Warp::lane() / 4 + Warp::lane() % 4 * 8;
    int first = begin_tile * gpu::kTileKeys + Warp::uniform_index() * Warp::kThreads;
    int position = first + own_key;
    RawIndex next_page = page_at(position + Team::kThreads);
    int slot = slot_on(page_at(position), cache, position);
#pragma unroll 1
    for (; first < end_tile * gpu::kTileKeys; first += Team::kThreads, position = first + own_key) {
      Words words;
      load(words, cache, options, slot);
      const float scale = slot >= 0 ? *cache.scale(slot) : 0.0F;

      // The next keys travel to L2 while these are scored.
      const int next_slot = slot_on(next_page, cache, position + Team::kThreads);
      next_page = page_at(position + 2 * Team::kThreads);
      if (next_slot >= 0) {
#pragma unroll
        for (int byte = 0; byte < kDim; byte += 128) ptx::prefetch_to_l2(cache.values(next_slot) + byte);
        ptx::prefetch_to_l2(cache.scale(next_slot));
      }
      __syncwarp();  // keeps the compiler from waiting for the loads first

      visit(position, slot, KeyOperand(cache.format, words, scale));
      slot = next_slot;
    }
  }

  // The score of this lane's key for a row whose query is loaded. The order of the sum is part of the contract: it must
  // not depend on where the key or the row is.
  __device__ float score(const PagedParams& params, const HeadOctet<kDim>* query, int row, int slot) const {
    float sums[4] = {};
    const HeadOctet<kDim>* end = query + octets_of(params);
    if constexpr (kIsPlain && kReadOnce) {
#pragma unroll 1
      for (; query + 1 < end; query += 2) add_octets<2>(query, sums);
    }
#pragma unroll 1
    for (; query < end; ++query) add_octets<1>(query, sums);

    // Four lanes hold parts of four keys; lane c ends with key c.
    const float sum = Warp::fold(Warp::fold(sums[0], sums[1], 1), Warp::fold(sums[2], sums[3], 1), 2);
    // Unless converted, products are half their value. An e4m3fnuz value is half of what its bits mean in E4M3.
    float score = sum * (holds<E4m3Fnuz>(format_) ? 0.5F : is_converted(format_) ? 1.0F : 2.0F) * scale_;
    if (has_block_scales(format_)) score = gpu::settle_fp4_score(params, row, slot, score);
    return slot >= 0 ? score : -INFINITY;
  }

 private:
  static constexpr int kSteps = kDim / 16;  // one for each 32-bit word that a lane holds of a key
  static constexpr KeyFormat kPlainFormat = e4m3_format(kDim);
  using Words = std::uint32_t[4][kSteps];  // this lane's quarter of four keys

  __device__ KeyOperand(KeyFormat format, Words& words, float scale) : format_(format), scale_(scale) {
    if (holds<E2m1>(format)) unpack(words);
    if (is_converted(format)) {
      widen(words, ptx::widen_e4m3);
      return;
    }
    const unsigned has_nans = holds<E4m3Fnuz>(format) ? find_nans(words, fnuz_nan_flags) : find_nans(words, nan_flags);
    if (has_nans >> Warp::lane() % 4 & 1U) scale_ = NAN;
    widen(words, [](std::uint32_t word) { return uint2{widen_even_bytes(word), widen_odd_bytes(word)}; });
  }

  template <class Pairs>
  __device__ void widen(const Words& words, Pairs pairs_of) {
#pragma unroll
    for (int key = 0; key < 4; ++key) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint2 pairs = pairs_of(words[key][step]);
        fragments_[key / 2][step][key % 2] = pairs.x;
        fragments_[key / 2][step][key % 2 + 2] = pairs.y;
      }
    }
  }

  // Several at once have more products in flight, and give the same bits.
  template <int kOctets>
  __device__ void add_octets(const HeadOctet<kDim>* octets, float (&sums)[4]) const {
    float dots[kOctets][2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint4 heads[kOctets];
#pragma unroll
      for (int o = 0; o < kOctets; ++o) heads[o] = octets[o].fragments[step / 2][Warp::lane()];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        ptx::mma_16x8x16(dots[i / 2][i % 2], fragments_[i % 2][step], heads[i / 2].x, heads[i / 2].y);
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        ptx::mma_16x8x16(dots[i / 2][i % 2], fragments_[i % 2][step + 1], heads[i / 2].z, heads[i / 2].w);
    }
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const float2 weights = octets[o].weights[Warp::lane() % 4];
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        sums[key] = fmaf(ptx::relu(dots[o][key / 2][key % 2 * 2]), weights.x, sums[key]);
        sums[key] = fmaf(ptx::relu(dots[o][key / 2][key % 2 * 2 + 1]), weights.y, sums[key]);
      }
    }
  }

  // FP4 keys fill only the first half of the words.
  __device__ static void load(Words& words, const PagedCache& cache, KeyOptions options, int own_slot) {
    // An unseen plain key reads slot 0. Loads under a condition would wait for each other.
    const auto own =
        kIsPlain || own_slot >= 0 ? reinterpret_cast<std::uintptr_t>(cache.values(greater(own_slot, 0))) : 0;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const auto* values = reinterpret_cast<const std::uint8_t*>(__shfl_sync(Warp::kAll, own, key, 4));
#pragma unroll
      for (int run = 0; run < kDim / 64; ++run) {
        const auto* source =
            reinterpret_cast<const uint4*>(values + (4 * run + Warp::lane() % 4) * cache.chunk_stride());
        const auto* parts = reinterpret_cast<const unsigned*>(source);
        const bool reads = kIsPlain || (values != nullptr && (run == 0 || !holds<E2m1>(cache.format)));
        uint4 four{};
        if (reads && options.are_aligned) four = kReadOnce ? __ldcs(source) : __ldcg(source);
        if (reads && !options.are_aligned)
          four = {__ldca(parts), __ldca(parts + 1), __ldca(parts + 2), __ldca(parts + 3)};
        words[key][4 * run] = four.x;
        words[key][4 * run + 1] = four.y;
        words[key][4 * run + 2] = four.z;
        words[key][4 * run + 3] = four.w;
      }
    }
  }

  __device__ void unpack(Words& words) {
    const std::uint32_t own_scales = __float_as_uint(scale_);
    scale_ = gpu::Fp4Scales(own_scales).factor();
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const gpu::E2m1Table table = gpu::Fp4Scales(__shfl_sync(Warp::kAll, own_scales, key, 4)).table(Warp::lane() % 4);
#pragma unroll
      for (int i = kSteps / 2 - 1; i >= 0; --i) {
        const uint2 eight = table.unpack(words[key][i]);
        words[key][2 * i] = eight.x;
        words[key][2 * i + 1] = eight.y;
      }
    }
  }

  // A bit for each of the four keys.
  template <class Flags>
  __device__ static unsigned find_nans(const Words& words, Flags flags_of) {
    unsigned keys = 0;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      std::uint32_t flags = 0;
#pragma unroll
      for (const std::uint32_t word : words[key]) flags |= flags_of(word);
      keys |= has_nan(flags) ? 1U << key : 0;
    }
    keys |= __shfl_xor_sync(Warp::kAll, keys, 1);
    return keys | __shfl_xor_sync(Warp::kAll, keys, 2);
  }

  std::uint32_t fragments_[2][kSteps][4];
  KeyFormat format_;
  float scale_;
};

// What the scorers need of keys with scales.
template <int kDim>
struct ScaledOperands {
  using Options = KeyOptions;
  using Octet = HeadOctet<kDim>;

  static Options options(const IndexerParams& params) { return KeyOptions::of(params.cache); }

  template <class RowAt>
  __device__ static void load(const PagedParams& params, RowAt row_at, int num_rows, Octet* octets) {
    load_queries(params, row_at, num_rows, octets);
  }

  template <bool kReadOnce, class... Arguments>
  __device__ static void for_each_key(const PagedCache& cache, Options options, const Arguments&... arguments) {
    if (options.are_plain) return KeyOperand<kDim, kReadOnce, true>::for_each(cache, options, arguments...);
    KeyOperand<kDim, kReadOnce, false>::for_each(cache, options, arguments...);
  }
};

}  // namespace kvsieve::portable
