// Exact top-k for few long rows. A team loads each piece of 4,096 scores as one_pass_kernel loads a row, and a row's
// teams select together.
#pragma once

#include <cstddef>

#include "cuda/launch.cuh"
#include "select/joint_select.cuh"
#include "topk/gpu/one_pass_kernel.cuh"
#include "topk/gpu/results.cuh"

namespace kvsieve::gpu {

struct PiecesParams {
  SelectionParams selection;
  Exchange exchange;
  Divisor row_pieces;
  int list_capacity;
};

// The list follows this. Its tags are positions.
struct alignas(16) PiecesStorage {
  PieceStorage piece;
  alignas(16) int results[kMaxOnePassWidth];
};

// JointSelect's Output.
struct PieceOutput {
  const SelectionParams& params;
  CandidateList list;
  const int* results;
  int row;

  __device__ bool is_plain() const { return params.out_positions == nullptr; }
  __device__ static bool needs_all() { return false; }

  __device__ void write(int /*piece*/, int count) const {
    write_entries(params, row, count, [&](int i) { return list.entries().tags[list.picks()[i]]; });
  }

  template <bool kIsPlain>
  __device__ auto of(int /*piece*/) const {
    return [*this, out = params.out_row(row)](int entry, int index) {
      out[entry] = index >= 0 ? results[index] : -1;
      if (kIsPlain || is_plain()) return;
      params.out_positions[row * params.out_positions_stride + entry] = index >= 0 ? list.entries().tags[index] : -1;
    };
  }
};

// The blocks past a row's end only answer the roll call.
template <class Score, bool kOnePage>
__global__ void __launch_bounds__(Team::kThreads, 2)
    one_pass_pieces_kernel(const __grid_constant__ PiecesParams params) {
  using Joint = JointSelect<1, kOnePassScores / 4>;
  auto& storage = dynamic_shared<PiecesStorage>();
  const CandidateList list(storage.piece.select, &storage + 1, params.list_capacity);
  const int row = params.row_pieces.quotient(static_cast<int>(blockIdx.x));
  const int index = params.row_pieces.remainder(static_cast<int>(blockIdx.x));
  const int own = kOnePassScores * Team::thread();
  const int first = index * kMaxOnePassWidth + own;
  storage.piece.init();
#pragma unroll
  for (int i = 0; i < kOnePassScores; i += 4)
    *reinterpret_cast<int4*>(list.entries().tags + own + i) = {first + i, first + i + 1, first + i + 2, first + i + 3};
  touch_parameters(params);
  Team::sync();

  const int warp = Warp::uniform_index();
  const RollCall roll_call = params.exchange.roll_call(static_cast<int>(gridDim.x));
  const OwnRun<Score, kOnePage> run(params.selection, row, first, [&] {
    if (warp == Joint::kAnsweringWarp) roll_call.answer();
    if (index == 0 && warp == Team::kWarps - 2) {
      params.exchange.mail(row).clear(params.row_pieces);
      __threadfence();
    }
  });
  const int pieces = greater(static_cast<int>(ceil_div<unsigned>(run.length, kMaxOnePassWidth)), 1);
  if (index >= pieces) {
    if (warp == Joint::kAnsweringWarp) roll_call.is_complete();
    return;
  }
  run.store(storage.piece.select, list.entries().scores + own);
#pragma unroll
  for (int i = 0; i < kOnePassScores; i += 4)
    *reinterpret_cast<int4*>(storage.results + own + i) = {run.results[i], run.results[i + 1], run.results[i + 2],
                                                           run.results[i + 3]};
  if (Team::thread() == 0) {
    storage.piece.piece = {index, pieces, row, row * params.row_pieces, kMaxOnePassWidth};
    storage.piece.size = kMaxOnePassWidth;
  }
  Team::sync();  // the list is written and counted
  Joint(&storage.piece, 1, list, params.exchange, params.selection.k)
      .run(roll_call, PieceOutput{params.selection, list, storage.results, row});
}

template <class Score>
void launch_one_pass_pieces(const DeviceFacts& device, const SelectionParams& selection, const Exchange& exchange,
                            const TopkRoute& route, void* stream) {
  constexpr int kCapacity = min_stream_capacity(kMaxOnePassWidth);
  constexpr std::size_t kBytes = sizeof(PiecesStorage) + CandidateList::bytes(kCapacity, kMaxOnePassWidth);
  static_assert(kBytes <= kOnePassPieceBytes);
  const LaunchShape shape{route.blocks, Team::kThreads, greater(kBytes, pair_bytes(device))};
  const PiecesParams params{selection, exchange, Divisor(route.row_pieces), kCapacity};
  if (runs_have_one_page(selection))
    return launch_dependent<one_pass_pieces_kernel<Score, true>, kMaxOnePassBytes>(device, shape, stream, params);
  launch_dependent<one_pass_pieces_kernel<Score, false>, kMaxOnePassBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu
