// A KeyFeed for tokens that are widened as they are loaded. Loading a tile then returns only when it is ready, and the
// next tile's tokens come to L2 meanwhile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/widening.cuh"
#include "attention/hopper/key_feed.cuh"

namespace kvsieve::hopper {

template <class Launch>
class WideningFeed : KeyFeed<Launch> {
  using Feed = KeyFeed<Launch>;
  using Part = gpu::TokenPart;

 public:
  // Has the methods of KeyRows.
  struct Rows {
    const WideningFeed& feed;
    const std::uint16_t* looked_up;
    unsigned octets;
    unsigned fp4_keys;  // a bit for each

    template <bool kLatent, bool kRope, int kPanels, class IsReadOnce>
    __device__ void start_panels(Panels<kPanels>& target, const WarpRows& rows, const KeyRuns&, IsReadOnce,
                                 ptx::MemoryBarrier& landed, SeenKeys* seen) const {
      const unsigned bits = __ballot_sync(Warp::kAll, looked_up != nullptr);
      if constexpr (kRope) rows.start_loading<0, true>(target, nullptr);
      if constexpr (kLatent) load(target, rows);
      landed.arrive_after_copies();
      __syncwarp();  // the values are written
      if (ptx::elect_one()) {
        if (seen != nullptr) seen->set(rows, bits);
        landed.arrive_expecting(0);
      }
      __syncwarp();
    }

    template <class IsReadOnce>
    __device__ void start_loading(Tile& tile, const WarpRows& rows, const KeyRuns& runs, IsReadOnce is_read_once,
                                  ptx::MemoryBarrier& landed, SeenKeys& seen) const {
      start_panels<true, true>(tile, rows, runs, is_read_once, landed, &seen);
    }

   private:
    template <int kPanels>
    __device__ void load(Panels<kPanels>& target, const WarpRows& rows) const {
      const auto for_parts = [&](auto visit) {
#pragma unroll 1
        for (int first = 0; first < WarpRows::kCount; first += Part::kWarpTokens) {
          const int key = first + Part::token();
          std::uint8_t* const panel = target.panels[Part::first_value() / kPanelValues];
          const int offset = gpu::swizzled_offset(rows.first() + key, Part::first_value() % kPanelValues * 2);
          visit(key, Part(panel + offset, panel + (offset ^ 16), target.kPanelBytes, (fp4_keys >> key & 1U) != 0));
          __syncwarp();
        }
      };
      for_parts([&](int key, const Part& part) {
        part.start_loading(gpu::pointer_from_lane(looked_up, key),
                           gpu::pointer_from_lane(looked_up, WarpRows::kCount + key));
      });
      ptx::commit_copies();
      feed.prefetch();
      ptx::wait_copies<0>();
      for_parts([](int, const Part& part) { part.widen(); });
      ptx::fence_async_proxy();  // the tensor cores read them next
    }
  };

  using Feed::Feed;

  __device__ Rows take(int position) {
    const unsigned fp4_keys = __ballot_sync(Warp::kAll, next_is_fp4());
    const KeyRows keys = Feed::take(position);
    return {*this, keys.looked_up, keys.octets, fp4_keys};
  }

 private:
  __device__ bool next_is_fp4() const { return gpu::holds_fp4(this->params_, this->next_.is_extra()); }

  // If the codes end within a line, the scales follow them there.
  __device__ void prefetch() const {
    const std::uint16_t* const part = this->next_.part(this->params_, WarpRows::looks_up_rest());
    const int halves = WarpRows::looks_up_rest() ? 1 : (next_is_fp4() ? 128 : 256);
#pragma unroll
    for (int i = 0; i < 256; i += ptx::kLineBytes / 2) {
      if (part != nullptr && i < halves) ptx::prefetch_to_l2(part + i);
    }
    __syncwarp();
  }
};

template <class Format, class Launch>
using FeedOf = std::conditional_t<gpu::kWidens<Format>, WideningFeed<Launch>, KeyFeed<Launch>>;

}  // namespace kvsieve::hopper
