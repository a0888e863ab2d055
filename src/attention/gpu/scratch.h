// Attention's use of a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/workspace.h"
#include "formats/tokens/half.h"

namespace kvsieve::gpu {

// A query's result over one piece of its keys. Those of a query are neighbours, in the order of the pieces.
struct alignas(16) Partial {
  float lse;  // base 2
  float top;  // the largest logit, likewise
  int query;  // row * heads + head
  std::uint16_t piece;
  std::uint16_t num_pieces;
};

struct AttentionScratch {
  std::uint32_t* tickets = nullptr;  // zero before a launch and after it; null if there is a block for each item
  int* num_partials = nullptr;       // for dense attention; null if no row may be split
  Partial* partials = nullptr;
  float* values = nullptr;  // room for kMaxLatentValues a partial; each 16 go in the order 0 1 8 9 2 3 10 11 ..
  int capacity = 0;         // in partials

  static std::size_t bytes(int capacity) { return values_part(capacity).end(); }

  static AttentionScratch at(void* workspace, int capacity) {
    const auto values =
        round_up(reinterpret_cast<std::uintptr_t>(values_part(capacity).in(workspace)), kValueAlignment);
    return {counters_part().in<std::uint32_t>(workspace), count_part().in<int>(workspace),
            partials_part(capacity).in<Partial>(workspace),
            reinterpret_cast<float*>(values),  // NOLINT(performance-no-int-to-ptr)
            capacity};
  }

 private:
  static constexpr std::uintptr_t kValueAlignment = 128;  // in memory, which is more than a workspace has

  static WorkspacePart count_part() { return zeros_part().then(sizeof(Partial)); }
  static WorkspacePart partials_part(int capacity) { return count_part().then(sizeof(Partial) * capacity); }
  static WorkspacePart values_part(int capacity) {
    return partials_part(capacity).then(sizeof(float) * kMaxLatentValues * capacity + kValueAlignment);
  }
};

// Some sparse calls launch attention twice, and decide on the device which launch does the work. The second one does if
// these numbers add up to more than zero.
struct Votes {
  int* values = nullptr;  // null if there is one launch
  int count = 0;
};

// What neighbouring rows pick between them. Each group of rows has a list, in which a key stands once.
struct Unions {
  static constexpr std::uint32_t kExtra = 1U << 31;  // added to a slot of the second cache
  static constexpr std::uint32_t kNoKey = ~0U;

  int* lengths = nullptr;          // [groups]
  std::uint32_t* keys = nullptr;   // [groups, stride]
  std::uint8_t* octets = nullptr;  // likewise; a bit for each eight queries of the group's tile that see the key
  int stride = 0;

  // At most, for a row of so many slots. A group's stride is rounded up to whole lines.
  static std::size_t row_bytes(int width) { return (sizeof(*keys) + sizeof(*octets)) * round_up(width, 128) + 8; }

  static Unions at(void* workspace, WorkspacePart before, int groups, int group_rows, int width) {
    const int stride = group_rows * round_up(width, 128);
    const std::size_t entries = std::size_t{1} * groups * stride;
    const WorkspacePart lengths = before.then(sizeof(int) * groups);
    const WorkspacePart keys = lengths.then(sizeof(std::uint32_t) * entries, 128);
    return {lengths.in<int>(workspace), keys.in<std::uint32_t>(workspace),
            keys.then(entries).in<std::uint8_t>(workspace), stride};
  }
};

// Packed tokens in bfloat16. The caches are cut into runs of neighbouring slots, the first cache's and then the
// second's, and a run is unpacked whole if some row picks from it.
struct UnpackedTokens {
  static constexpr int kRunSlots = 64;
  static constexpr int kTokenValues = HalfToken::kValues;
  static constexpr int kMaxRuns = 1 << 18;
  static constexpr int kMaxUnpackedRuns = 1775;

  std::uint32_t* marks = nullptr;  // a bit for each run: whether it is picked from
  int* places = nullptr;           // [runs]; the order of such a run among them
  std::uint16_t* tokens = nullptr;
  int first_extra_run = 0;
  int num_runs = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int mark_words() const { return ceil_div(num_runs, 32); }

  static std::size_t bytes(WorkspacePart before) { return tokens_part(before).end(); }

  static UnpackedTokens at(void* workspace, WorkspacePart before, int slots, int extra_slots) {
    const auto tokens = round_up(reinterpret_cast<std::uintptr_t>(tokens_part(before).in(workspace)), kAlignment);
    return {marks_part(before).in<std::uint32_t>(workspace), places_part(before).in<int>(workspace),
            reinterpret_cast<std::uint16_t*>(tokens),  // NOLINT(performance-no-int-to-ptr)
            runs_of(slots), runs_of(slots) + runs_of(extra_slots)};
  }

  static int runs_of(int slots) { return static_cast<int>(ceil_div<std::int64_t>(slots, kRunSlots)); }

 private:
  static constexpr std::uintptr_t kAlignment = 128;

  static WorkspacePart marks_part(WorkspacePart before) { return before.then(kMaxRuns / 8, 16); }
  static WorkspacePart places_part(WorkspacePart before) { return marks_part(before).then(sizeof(int) * kMaxRuns); }
  static WorkspacePart tokens_part(WorkspacePart before) {
    return places_part(before).then(sizeof(*tokens) * kTokenValues * kRunSlots * kMaxUnpackedRuns + kAlignment);
  }
};

// They follow the partial results, and the unions or unpacked tokens follow them.
inline WorkspacePart votes_part(int partials, int count) {
  return WorkspacePart{0, static_cast<int>(AttentionScratch::bytes(partials))}.then(sizeof(int) * count, 16);
}

}  // namespace kvsieve::gpu
