// Exact top-k for few long rows. A team loads each piece of 4,096 or 8,192 scores as one_pass_kernel loads a row, and a
// row's teams select together.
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
  bool runs_have_one_page;
};

// The list follows this. Its tags are positions.
template <int kRuns>
struct alignas(16) PiecesStorage {
  PieceStorage piece;
  alignas(16) int results[kRuns * kMaxOnePassWidth];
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

// The blocks past a row's end only answer the roll call. With one run, kOnePage stands for runs_have_one_page.
template <class Score, int kRuns, bool kOnePage = false>
__global__ void __launch_bounds__(Team::kThreads, kRuns == 1 ? 2 : 1)
    one_pass_pieces_kernel(const __grid_constant__ PiecesParams params) {
  using Joint = JointSelect<1, kRuns == 1 ? kOnePassScores / 4 : 0>;
  constexpr int kPieceSize = kRuns * kMaxOnePassWidth;
  auto& storage = dynamic_shared<PiecesStorage<kRuns>>();
  const CandidateList list(storage.piece.select, &storage + 1, params.list_capacity);
  const int row = params.row_pieces.quotient(static_cast<int>(blockIdx.x));
  const int index = params.row_pieces.remainder(static_cast<int>(blockIdx.x));
  const int own = kOnePassScores * Team::thread();
  storage.piece.init();
#pragma unroll
  for (int i = 0; i < kPieceSize; i += 4 * Team::kThreads) {
    const int first = index * kPieceSize + i + 4 * Team::thread();
    reinterpret_cast<int4*>(list.entries().tags + i)[Team::thread()] = {first, first + 1, first + 2, first + 3};
  }
  touch_parameters(params);
  Team::sync();

  const int warp = Warp::uniform_index();
  const RollCall roll_call = params.exchange.roll_call(static_cast<int>(gridDim.x));
  OwnRun<Score> runs[kRuns];
  const auto prepare_to_meet = [&] {
    if (warp == Joint::kAnsweringWarp) roll_call.answer();
    if (index == 0 && warp == Team::kWarps - 2) {
      params.exchange.mail(row).clear(params.row_pieces);
      __threadfence();
    }
  };
  const bool one_page = kOnePage || (kRuns > 1 && params.runs_have_one_page);
  const int length = load_runs(params.selection, row, index * kPieceSize + own, one_page, runs, prepare_to_meet);
  const int pieces = greater(static_cast<int>(ceil_div<unsigned>(length, kPieceSize)), 1);
  if (index >= pieces) {
    if (warp == Joint::kAnsweringWarp) roll_call.is_complete();
    return;
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i)
    runs[i].store(storage.piece.select, list.entries().scores + i * kMaxOnePassWidth + own);
#pragma unroll
  for (int i = 0; i < kRuns * kOnePassScores; i += 4) {
    const int* four = runs[i / kOnePassScores].results + i % kOnePassScores;
    *reinterpret_cast<int4*>(storage.results + i / kOnePassScores * kMaxOnePassWidth + own + i % kOnePassScores) = {
        four[0], four[1], four[2], four[3]};
  }
  if (Team::thread() == 0) {
    storage.piece.piece = {index, pieces, row, row * params.row_pieces, kPieceSize};
    storage.piece.size = kPieceSize;
  }
  Team::sync();  // the list is written and counted
  Joint(&storage.piece, 1, list, params.exchange, params.selection.k)
      .run(roll_call, PieceOutput{params.selection, list, storage.results, row});
}

template <class Score>
void launch_one_pass_pieces(const DeviceFacts& device, const SelectionParams& selection, const Exchange& exchange,
                            const TopkRoute& route, void* stream) {
  const int capacity = route.piece_runs == 1 ? min_stream_capacity(kMaxOnePassWidth) : 2 * kMaxOnePassWidth;
  const PiecesParams params{selection, exchange, Divisor(route.row_pieces), capacity, runs_have_one_page(selection)};
  if (route.piece_runs == 2) {
    static_assert(sizeof(PiecesStorage<2>) + CandidateList::bytes(2 * kMaxOnePassWidth, kMaxOnePassWidth) <=
                  kLongPieceBytes);
    return launch_dependent<one_pass_pieces_kernel<Score, 2>, kLongPieceBytes>(
        device, {route.blocks, Team::kThreads, kLongPieceBytes}, stream, params);
  }
  const std::size_t bytes = sizeof(PiecesStorage<1>) + CandidateList::bytes(capacity, kMaxOnePassWidth);
  const LaunchShape shape{route.blocks, Team::kThreads, greater(bytes, pair_bytes(device))};
  if (params.runs_have_one_page)
    return launch_dependent<one_pass_pieces_kernel<Score, 1, true>, kMaxOnePassBytes>(device, shape, stream, params);
  launch_dependent<one_pass_pieces_kernel<Score, 1, false>, kMaxOnePassBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu
