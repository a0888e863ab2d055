// What the kernels take that attend block by block, and their use of a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/gpu/scratch.h"
#include "attention/gqa/params.h"
#include "cuda/runtime.h"

namespace kvsieve::gpu::by_block {

inline constexpr int kKeys = 128;  // of a block
inline constexpr int kDim = 128;
inline constexpr int kMaxSlabRows = 4096;

// A row that picks a block.
struct Reader {
  std::uint32_t num_keys : 8;  // that it sees of the block
  std::uint32_t pick : 24;     // the row in the slab times the width, plus the entry
};

// A block, and some of its readers.
struct alignas(16) Item {
  int request;
  int block;
  int first_reader;
  std::uint16_t num_readers;  // 0 when the work is done
  std::uint16_t num_keys;     // no reader sees more
};

// A query's result over one pick. Its values are float16.
struct alignas(8) PickTotal {
  float lse;    // base 2
  float scale;  // of its values
};

struct Counters {
  std::uint32_t items;
  std::uint32_t tickets;
};

// The lists are those of all key heads, and the results those of one.
struct Scratch {
  static constexpr int kChunks = kDim / 8;  // of a result

  Counters* counters = nullptr;  // [key heads]; zero before a slab and after it
  Item* items = nullptr;         // [key heads, picks]
  Reader* readers = nullptr;     // likewise
  PickTotal* totals = nullptr;   // [picks, heads per key]
  std::byte* values = nullptr;   // likewise; chunk 4 i + j has the four pairs from 32 i + 2 j on that are 8 apart

  // Unpacked tokens take this much of every workspace.
  static std::size_t room() { return UnpackedTokens::bytes(zeros_part()) - zeros_part().end() - 2 * kAlignment; }

  static std::size_t pick_bytes(int key_heads, int heads_per_key) {
    return key_heads * (sizeof(Item) + sizeof(Reader)) + heads_per_key * (sizeof(PickTotal) + 16 * kChunks);
  }

  static Scratch at(void* workspace, int picks, int key_heads, int heads_per_key) {
    const WorkspacePart items = zeros_part().then(sizeof(Item) * key_heads * picks, sizeof(Item));
    const WorkspacePart totals = items.then(sizeof(PickTotal) * picks * heads_per_key);
    const WorkspacePart readers = totals.then(sizeof(Reader) * key_heads * picks);
    const auto values = round_up(reinterpret_cast<std::uintptr_t>(readers.then(0).in(workspace)), kAlignment);
    return {counters_part().in<Counters>(workspace), items.in<Item>(workspace), readers.in<Reader>(workspace),
            totals.in<PickTotal>(workspace),
            reinterpret_cast<std::byte*>(values)};  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  static constexpr std::uintptr_t kAlignment = 256;
};

// A slab of rows, and for the kernels after the first, one key head.
struct Launch : GqaParams {
  Scratch scratch;
  int first_row = 0;
  int slab_rows = 0;
  int key_head = 0;
  Divisor row_picks = 1;     // the width
  Divisor pick_queries = 1;  // the heads per key
  Divisor item_readers = 1;  // at most

  [[nodiscard]] KVSIEVE_HOST_DEVICE int first_of_lists(int head) const { return head * slab_rows * width; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex block(int row, int head, int entry) const {
    return picks[row].shifted(head * picks_head_stride).raw(entry);
  }
};

struct Step {
  int slab_rows = 0;  // of all but the last
  int blocks = 0;     // that attend, and that merge
  int item_queries = 0;
  bool clears = false;
};

// Only in builds with CUDA.
void attend(const DeviceFacts& device, const GqaParams& params, const Step& step, const Context& context);

}  // namespace kvsieve::gpu::by_block
