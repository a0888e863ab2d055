// The paged key cache: uint8 or int8, shaped [pages, page_size, 1, n], [pages, page_size, n] or [pages, page_size * n].
// A page holds its keys' values, then their scales. A key's size in bytes, n, tells the format:
//
//   132  FP8: 128 E4M3 values, or e4m3fnuz ones if the queries are, and a float32 scale
//    68  FP4: 128 E2M1 values, and a UE8M0 scale for each 32 of them
#pragma once

#include <array>
#include <cstdint>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

enum class CacheFormat : std::uint8_t { kFp8, kFp4 };

// AITER's preshuffled pages interleave each 16 keys in runs of 16 bytes. They are FP8, and hold at least 16 keys.
enum class CacheLayout : std::uint8_t { kPlain, kPreshuffled };

// The shape to allocate for a new cache. Throws unless the calls accept a cache of this size.
std::array<std::int64_t, 4> cache_shape(std::int64_t num_pages, std::int64_t page_size,
                                        CacheFormat format = CacheFormat::kFp8);

enum class ScaleRounding : std::uint8_t { kNone, kUpToPowerOfTwo };

// Quantises `keys`, float32, float16 or bfloat16 [n, 128], into `slots`, int32 or int64 [n]. Slots outside the cache,
// such as -1, are skipped. An FP8 key's scale is max(amax, 1e-4) / 448. That of 32 FP4 values is max(amax, 1e-4) / 6,
// always rounded up to a power of two.
void store_keys(const Tensor& cache, const Tensor& keys, const Tensor& slots,
                ScaleRounding rounding = ScaleRounding::kNone, const Context& context = {},
                CacheLayout layout = CacheLayout::kPlain);

// All on one device. Tables and indices are int32 or int64.
struct GatherInputs {
  Tensor cache{};
  Tensor block_table{};  // [requests, pages]: page ids
  Tensor key_indptr{};   // [requests + 1]: request b's first keys go to key_indptr[b] .. key_indptr[b + 1]
  // Optional, [requests]: request b uses line table_rows[b] of a table with any number of lines.
  Tensor table_rows{};
  CacheLayout layout = CacheLayout::kPlain;
};

// Copies keys out of the cache into `keys` and `scales`, which are as FlatIndexerInputs takes them. A flat key that
// belongs to no request, or that its request does not see, gets values of zero and a scale of all ones, which is NaN.
void gather_keys(const GatherInputs& inputs, const Tensor& keys, const Tensor& scales, const Context& context = {});

// Reads the pages `page_ids`, int32 [n], and computes nothing: the floor under any call that scores them.
void read_pages(const Tensor& cache, const Tensor& page_ids, const Context& context = {});

}  // namespace kvsieve
