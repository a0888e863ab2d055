// Stores one request's keys in a paged cache, picks the best few on the CPU, and checks them.
#include <kvsieve/kvsieve.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace {

using kvsieve::contiguous;
using kvsieve::DType;

constexpr int kHeadDim = 128;
constexpr int kHeads = 8;
constexpr int kPageSize = 64;
constexpr int kPages = 4;
constexpr int kLength = 200;
constexpr int kPicks = 3;
constexpr std::uint8_t kOneInE4M3 = 0x38;

constexpr std::array<std::int32_t, kPages> kBlockTable{2, 0, 3, 1};
constexpr std::array<int, kPicks> kStrongPositions{5, 70, 199};

std::int32_t slot_of(int position) { return kBlockTable[position / kPageSize] * kPageSize + position % kPageSize; }

// Every key is weak but for those at kStrongPositions.
void fill(const kvsieve::Tensor& cache) {
  std::vector<std::array<float, kHeadDim>> keys(kLength);
  std::vector<std::int32_t> slots(kLength);
  for (int position = 0; position < kLength; ++position) {
    keys[position].fill(0.25F);
    slots[position] = slot_of(position);
  }
  for (const int position : kStrongPositions) keys[position].fill(2.0F);
  kvsieve::store_keys(cache, contiguous(keys.data(), DType::kFloat32, {kLength, kHeadDim}),
                      contiguous(slots.data(), DType::kInt32, {kLength}));
}

std::array<std::int32_t, kPicks> pick(const kvsieve::Tensor& cache) {
  const std::vector<std::uint8_t> q(std::size_t{kHeads} * kHeadDim, kOneInE4M3);
  const std::vector<float> weights(kHeads, 1.0F);
  const std::int32_t length = kLength;
  std::array<std::int32_t, kPicks> slots{};
  kvsieve::index_topk({.q = contiguous(q.data(), DType::kFloat8E4M3, {1, kHeads, kHeadDim}),
                       .cache = cache,
                       .weights = contiguous(weights.data(), DType::kFloat32, {1, kHeads}),
                       .seq_lens = contiguous(&length, DType::kInt32, {1}),
                       .block_table = contiguous(kBlockTable.data(), DType::kInt32, {1, kPages})},
                      kPicks, {.out = contiguous(slots.data(), DType::kInt32, {1, kPicks})});
  return slots;
}

}  // namespace

int main() try {
  const auto [pages, page_size, one, key_bytes] = kvsieve::cache_shape(kPages, kPageSize);
  std::vector<std::uint8_t> memory(pages * page_size * key_bytes);
  const kvsieve::Tensor cache = contiguous(memory.data(), DType::kUInt8, {pages, page_size, one, key_bytes});
  fill(cache);
  const auto slots = pick(cache);

  std::cout << "kvsieve " << kvsieve::build_info().version << " on " << kvsieve::cpu_simd_name() << '\n';
  bool right = true;
  for (int i = 0; i < kPicks; ++i) {
    const std::int32_t expected = slot_of(kStrongPositions[i]);
    std::cout << "picked slot " << slots[i] << ", expected " << expected << '\n';
    right = right && slots[i] == expected;
  }
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
