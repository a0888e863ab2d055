// The scratch memory of a call that ranks a slab of rows in one kernel, and selects in the next.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "kvsieve/topk.h"
#include "paging/paged_rows.h"

namespace kvsieve {

// A row has one list of ranks or several. Lists count from the slab's first.
struct RankSlab {
  static constexpr int kMaxRows = 4096;
  static constexpr int kAlignment = 128;

  int row_lists = 1;
  int width = 0;  // a multiple of four
  RowRange rows = {};
  std::int32_t* lengths = nullptr;  // [lists]
  float* ranks = nullptr;           // [lists, width], as far as those lengths

  [[nodiscard]] int bytes_for(int count) const { return kAlignment + 4 * row_lists * (width + 1) * count; }
  [[nodiscard]] int rows_in(int bytes) const {
    return lesser((bytes - bytes_for(0)) / (bytes_for(1) - bytes_for(0)), int{kMaxRows});
  }

  // Slabs are of equal size, so that none is left with a few rows.
  static RowRange after(RowRange last, int all_rows, int max_rows) {
    const int left = all_rows - last.end;
    return {last.end, last.end + (left > 0 ? left / ((left - 1) / max_rows + 1) : 0)};
  }

  // Becomes each slab of a call's rows in turn, and calls step(). `memory` is aligned to 16 bytes.
  template <class Step>
  void for_each(int all_rows, int max_rows, void* memory, Step step) {
    for (rows = after({}, all_rows, max_rows); rows.begin < all_rows; rows = after(rows, all_rows, max_rows)) {
      const gpu::WorkspacePart lengths_part = gpu::WorkspacePart{}.then(sizeof(std::int32_t) * num_lists());
      lengths = lengths_part.in<std::int32_t>(memory);
      ranks = lengths_part.then(0, kAlignment).in<float>(memory);
      step();
    }
  }

  // Every step-th list from `first` on.
  [[nodiscard]] SelectionInputs as_inputs(Device device, int first = 0, int step = 1) const {
    const std::int64_t count = num_lists() / step;
    SelectionInputs inputs{contiguous(ranks_of(first), DType::kFloat32, {count, width}, device),
                           contiguous(lengths + first, DType::kInt32, {count}, device)};
    inputs.scores.strides[0] *= step;
    inputs.lengths.strides[0] *= step;
    return inputs;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int num_rows() const { return rows.end - rows.begin; }
  [[nodiscard]] int num_lists() const { return list_of(rows.end); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int list_of(int row) const { return (row - rows.begin) * row_lists; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE float* ranks_of(int list) const { return ranks + std::ptrdiff_t{list} * width; }
};

}  // namespace kvsieve
