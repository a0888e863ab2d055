// Finds a block's work items in dense attention. Blocks take them in order, the first by their index and the rest by
// ticket.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/gpu/split_choice.cuh"
#include "attention/gpu/work_item.cuh"
#include "base/portability.h"
#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

// Lives in shared memory.
template <int kTileQueries, int kTileKeys>
class DenseSchedule {
  using Cut = RequestCut<kTileQueries, kTileKeys>;
  using Choice = SplitChoice<Cut>;

 public:
  __device__ static bool reads(const AttentionLaunch&) { return true; }

  // By the whole block; its first warp writes the item. `spare` is free again at the block's next sync.
  template <class Spare>
  __device__ void first(const AttentionLaunch& params, Spare& spare, WorkItem& item) {
    static_assert(sizeof(Spare) >= sizeof(Choice));
    auto& choice = reinterpret_cast<Choice&>(spare);
    const bool may_split = params.scratch.num_partials != nullptr;
    const int warp = Warp::uniform_index();
    if (__builtin_expect(params.takes.most != 0, false) && !takes_batch(params, reinterpret_cast<int*>(&spare))) {
      if (threadIdx.x == 0) item.num_queries = 0;
      if (threadIdx.x == 0 && may_split) *params.scratch.num_partials = 0;
      return;
    }
    if (warp >= Choice::kWarps) {
      if (may_split && warp < Choice::kWarps + 4) prefetch_any_keys(params, warp - Choice::kWarps);
      return;
    }
    if (warp >= Choice::kWarps - 4) warm_indices(params, warp % 4);
    Split split{.items = params.max_items};
    if (may_split) split = choice.choose(params, warp);
    if (warp != 0) return;

    density_ = split.density;
    has_more_ = split.items > static_cast<int>(gridDim.x) && params.scratch.tickets != nullptr;
    if (may_split && blockIdx.x == 0) *params.scratch.num_partials = split.partials;
    find(params, split.density, split.own_window, static_cast<int>(blockIdx.x), item,
         [&](int index) { return may_split ? choice.request(index) : params.request(index); });
  }

  // By the first warp, after each item.
  __device__ void next(const AttentionLaunch& params, WorkItem& item) {
    if (!has_more_) {
      item.num_queries = 0;
      return;
    }
    const int ticket = Warp::from_lane(Warp::lane() == 0 ? atomicAdd(params.scratch.tickets, 1U) : 0U, 0);
    const RequestWindow window = window_;
    __syncwarp();  // every lane has read it
    const int total = find(params, density_, window, static_cast<int>(gridDim.x) + ticket, item,
                           [&](int index) { return params.request(index); });
    if (ticket + 1 == total) *params.scratch.tickets = 0;  // there is one for each item, so this is the last
  }

 private:
  // By the whole block. `counts` has room for each warp.
  __device__ __noinline__ static bool takes_batch(const AttentionParams& params, int* counts) {
    int own = 0;
#pragma unroll 4
    for (int request = static_cast<int>(threadIdx.x); request < params.num_requests; request += blockDim.x) {
      own += params.q_indptr[request + 1] > params.q_indptr[request];
    }
    own = Warp::sum(own);
    if (Warp::lane() == 0) counts[Warp::index()] = own;
    __syncthreads();  // the counts are written
    const int requests = Warp::sum(Warp::lane() < blockDim.x / Warp::kThreads ? counts[Warp::lane()] : 0);
    __syncthreads();  // and read
    const int rows = params.q_indptr.raw(params.num_requests).clamped(params.num_rows) -
                     params.q_indptr.raw(0).clamped(params.num_rows);
    const int mean = ceil_div(greater(rows, 0) * params.num_heads, greater(requests, 1));
    return mean > params.takes.above && mean <= params.takes.most;
  }

  // A thread's loads for a request wait for each other. Warps that have nothing else to do bring the first 256 entries
  // of each array into L1 at the same time.
  __device__ static void warm_indices(const AttentionParams& params, int which) {
    const IndexArray& array = which < 2 ? (which == 0 ? params.q_indptr : params.kv_indptr)
                                        : (which == 2 ? params.kv_lens : params.table_rows);
    const int index = 8 * Warp::lane();
    keep(array.raw_or(index < params.num_requests, index, 0).low);
  }

  // Memory would be idle while the blocks divide the work. So four spare warps of each block fetch 64 16-bit keys from
  // the front of the list or of a line of the table, which some item very likely needs.
  __device__ static void prefetch_any_keys(const AttentionLaunch& params, int warp) {
    if (params.format != kHalfTokens || params.table_rows.data != nullptr || params.num_requests == 0) return;
    const unsigned lines = params.kv_indptr.data != nullptr ? 1 : params.num_requests;
    const WorkItem line{.request = {.first_page = blockIdx.x % lines * params.table_line_stride},
                        .end_key = params.max_length()};
    const KeyPlace<AttentionLaunch> place(params, line,
                                          static_cast<int>(blockIdx.x / lines) * 64 + 16 * warp + Warp::lane() % 16);
    const bool is_rest = Warp::lane() >= 16;
    const std::uint16_t* part = place.part(params, is_rest);
    if (part != nullptr) ptx::prefetch_to_l2(part, 2 * (is_rest ? HalfToken::kRopeValues : HalfToken::kLatentValues));
    __syncwarp();
  }

  // Looks from `window` on. Returns the number of items if `index` is past them, and otherwise 0.
  template <class Read>
  __device__ int find(const AttentionLaunch& params, float density, RequestWindow window, int index, WorkItem& item,
                      Read read) {
#pragma unroll 1
    for (; window.first_request <= params.num_requests && window.first_item < params.max_items;
         window.first_request += Warp::kThreads) {
      const int own = window.first_request + Warp::lane();
      const AttentionRequest request = own <= params.num_requests ? read(own) : AttentionRequest{};
      const Cut cut(params, request, density);
      const int first_item = window.first_item + Warp::inclusive_sum(cut.items()) - cut.items();
      const int first_partial = window.first_partial + Warp::inclusive_sum(cut.partials()) - cut.partials();
      const int end_item = window.first_item + Warp::sum(cut.items());
      if (index < lesser(end_item, params.max_items)) {
        if (index >= first_item && index < first_item + cut.items()) {
          item = cut.item(params, request, index - first_item, first_partial);
          window_ = window;
        }
        return 0;
      }
      window.first_item = end_item;
      window.first_partial += Warp::sum(cut.partials());
    }
    item.num_queries = 0;
    return lesser(window.first_item, params.max_items);
  }

  float density_;
  RequestWindow window_;  // the one with the block's last item
  bool has_more_;         // whether there may be more items than blocks
};

}  // namespace kvsieve::gpu
