// Where a work item's queries and keys are. Dense and sparse attention differ in nothing else but their schedules.
#pragma once

#include <cstdint>

#include "attention/gpu/work_item.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

template <class T>
__device__ __forceinline__ T* pointer_from_lane(T* own, int lane) {
  return reinterpret_cast<T*>(Warp::from_lane(reinterpret_cast<std::uintptr_t>(own), lane));
}

// In one of the arrays of queries or results.
template <class T>
__device__ __forceinline__ T* query_vector(const QueryParams& params, const Vectors<T>& vectors, int query) {
  return vectors.at(params.num_heads.quotient(query), params.num_heads.remainder(query));
}

// How far query `index` of an item's tile lies after its first. Padding lies past the item's last.
template <class Launch>
__device__ __forceinline__ int query_offset(const Launch& params, int index) {
  if constexpr (kIsUnion<Launch>) {
    const int head = params.padded_heads.remainder(index);
    return head < params.num_heads ? params.padded_heads.quotient(index) * params.num_heads + head : kUnionQueries;
  }
  return index;
}

// The vector of query `index` of an item's tile. Null for padding, and for an array that is left out.
template <class Launch, class T>
__device__ __forceinline__ T* query_vector(const Launch& params, const Vectors<T>& vectors, const WorkItem& item,
                                           int index) {
  const int offset = query_offset(params, index);
  return offset < item.num_queries && vectors.data != nullptr ? query_vector(params, vectors, item.first_query + offset)
                                                              : nullptr;
}

// The position before which query `index` of an item sees keys.
__device__ __forceinline__ int visible_end(const AttentionParams& params, const WorkItem& item, int index) {
  const int query = item.first_query + lesser(index, item.num_queries - 1);
  return lesser(params.visible(item.request, params.num_heads.quotient(query)), item.end_key);
}

__device__ __forceinline__ int visible_end(const SparseParams&, const WorkItem& item, int) { return item.end_key; }

// Whether, most likely, no other item reads this one's keys. They need not stay in L2 then, and memory binds.
template <int kTileQueries>
__device__ __forceinline__ bool is_read_once(const AttentionParams& params, const WorkItem& item) {
  return item.request.num_rows * params.num_heads <= kTileQueries;
}

template <int kTileQueries>
__device__ __forceinline__ bool is_read_once(const SparseParams& params, const WorkItem&) {
  constexpr int kMaxDecodeRows = 512;  // more are taken for a prompt's, whose picks overlap
  return params.num_heads <= kTileQueries && params.num_rows <= kMaxDecodeRows;
}

template <int kTileQueries>
__device__ __forceinline__ bool is_read_once(const UnionLaunch& params, const WorkItem&) {
  return params.pieces > 1;  // so few rows are speculative ones
}

// RawIndex::below as one comparison. The compiler would test the high word where it is loaded, and so wait there.
__device__ __forceinline__ bool is_below(RawIndex index, int limit) {
  const auto word = [](int bits) { return std::uint64_t{static_cast<std::uint32_t>(bits)}; };
  return (word(index.high) << 32 | word(index.low)) < word(limit);
}

// Working out both is faster than choosing the strides first: parameters that differ between lanes are loads, which
// queue behind the copies of keys.
__device__ __forceinline__ const std::uint16_t* part_at(const Vectors<const std::uint16_t>& values,
                                                        const Vectors<const std::uint16_t>& rest, unsigned page,
                                                        unsigned offset, bool is_rest) {
  const std::uint16_t* first = values.data + page * values.outer_stride + offset * values.inner_stride;
  const std::uint16_t* second = rest.data + page * rest.outer_stride + offset * rest.inner_stride;
  asm("" : "+l"(first), "+l"(second));
  return is_rest ? second : first;
}

// Where a key is in its cache. Nothing waits for its page id or slot until another method is called.
//
// part(params, is_rest) gives its values or the rest of it, as TokenCache has them. It is null for a key that is
// unseen.
template <class Launch>
class KeyPlace;

template <>
class KeyPlace<AttentionLaunch> {
 public:
  __device__ KeyPlace(const AttentionParams& params, const WorkItem& item, int position)
      : offset_(params.offset_in_page(position)) {
    if (position < item.end_key) page_ = params.page(item.request, position);
  }

  __device__ int page() const { return page_.low; }
  __device__ int offset() const { return offset_; }

  __device__ const std::uint16_t* part(const AttentionParams& params, bool is_rest) const {
    const std::uint16_t* either = part_at(params.keys.latent, params.keys.rope, page_.low, offset_, is_rest);
    return is_below(page_, params.num_pages) ? either : nullptr;
  }

 private:
  RawIndex page_{.low = -1};
  int offset_;
};

template <>
class KeyPlace<SparseLaunch> {
 public:
  __device__ KeyPlace(const SparseParams& params, const WorkItem& item, int position)
      : is_extra_(position >= item.request.length) {
    if (position >= item.end_key) return;
    const int index = position - (is_extra_ ? item.request.length : 0);
    with_list(params, [&](const SlotList& list) { slot_ = list.slot(item.request.first_row, index); });
  }

  __device__ KeyPlace(int slot, bool is_extra) : slot_{.low = slot}, is_extra_(is_extra) {}

  __device__ bool is_seen(const SparseParams& params) const {
    return is_below(slot_, is_extra_ ? params.lists[1].cache.num_slots : params.lists[0].cache.num_slots);
  }

  __device__ const std::uint16_t* part(const SparseParams& params, bool is_rest) const {
    const std::uint16_t* place = nullptr;
    with_list(params, [&](const SlotList& list) {
      const TokenCache& cache = list.cache;
      const std::uint16_t* either = part_at(cache.values, cache.rest, cache.page_size.quotient(slot_.low),
                                            cache.page_size.remainder(slot_.low), is_rest);
      place = is_below(slot_, cache.num_slots) && (!is_rest || cache.rest.data != nullptr) ? either : nullptr;
    });
    return place;
  }

 protected:
  // A branch, for the reason that part_at gives.
  template <class Use>
  __device__ void with_list(const SparseParams& params, Use use) const {
    if (is_extra_) {
      use(params.lists[1]);
      asm volatile("");  // keeps the two apart
    } else {
      use(params.lists[0]);
    }
  }

  RawIndex slot_{.low = -1};
  bool is_extra_;
};

template <>
class KeyPlace<UnpackedLaunch> : KeyPlace<SparseLaunch> {
 public:
  using KeyPlace<SparseLaunch>::KeyPlace;

  __device__ const std::uint16_t* part(const UnpackedLaunch& params, bool is_rest) const {
    if (!is_seen(params) || (is_rest && params.queries.rope.data == nullptr)) return nullptr;
    const UnpackedTokens& unpacked = params.unpacked;
    const auto slot = static_cast<unsigned>(slot_.low);
    const int place = unpacked.places[slot / unpacked.kRunSlots + (is_extra_ ? unpacked.first_extra_run : 0)];
    return unpacked.tokens + ((place * unpacked.kRunSlots + slot % unpacked.kRunSlots) * unpacked.kTokenValues +
                              (is_rest ? HalfToken::kLatentValues : 0));
  }
};

template <>
class KeyPlace<UnionLaunch> {
 public:
  __device__ KeyPlace(const UnionLaunch& params, const WorkItem& item, int position) {
    if (position >= item.end_key) return;
    const unsigned index = item.request.first_row * params.unions.stride + position;
    key_ = params.unions.keys[index];
    octets_ = params.unions.octets[index];
  }

  __device__ unsigned octets() const { return octets_; }

  // No cache has the slot that kNoKey leaves.
  __device__ const std::uint16_t* part(const SparseParams& params, bool is_rest) const {
    return KeyPlace<SparseLaunch>(key_ & ~Unions::kExtra, key_ >= Unions::kExtra).part(params, is_rest);
  }

 private:
  std::uint32_t key_ = Unions::kNoKey;
  unsigned octets_ = 0;
};

}  // namespace kvsieve::gpu
