// The GPU selection blocks, without any scoring.
#include <bit>
#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <utility>

#include "cuda/launch.cuh"
#include "cuda_support.cuh"
#include "select/candidate_list.cuh"
#include "select/row_pieces.cuh"

namespace kvsieve::gpu {
namespace {

using SelectTest = CudaTest;
using Pattern = std::function<float(int position, std::mt19937& random)>;

float normal(std::mt19937& random) { return std::normal_distribution<float>()(random); }

float any_but_nan(std::mt19937& random) {
  const auto score = std::bit_cast<float>(std::uint32_t(random()));
  return std::isnan(score) ? -INFINITY : score;
}

const std::pair<std::string, Pattern> kPatterns[] = {
    {"normal", [](int, auto& random) { return normal(random); }},
    {"equal", [](int, auto&) { return 3.0F; }},
    {"rising", [](int position, auto&) { return static_cast<float>(position); }},
    {"signed zeros", [](int, auto& random) { return random() % 2 ? 0.0F : -0.0F; }},
    {"last bits", [](int, auto& random) { return std::bit_cast<float>(std::uint32_t(0x3f800000 + random() % 7)); }},
    {"subnormal", [](int, auto& random) { return std::bit_cast<float>(std::uint32_t(random() % 3000)); }},
    {"any bits", [](int, auto& random) { return any_but_nan(random); }},
    {"few pickable", [](int, auto& random) { return random() % 50 ? -INFINITY : normal(random); }},
    {"infinities", [](int, auto& random) { return random() % 3 ? std::copysign(INFINITY, normal(random)) : 1.0F; }},
    {"outliers", [](int, auto& random) { return normal(random) * (random() % 20 ? 1e-20F : 1e37F); }},
};

// Selects twice, so that the second selection depends on the first having left the storage clean.
template <ListMemory kMemory>
__global__ void select_kernel(const float* scores, int size, int k, void* global_list, int* picks, int* count) {
  __shared__ SelectStorage storage;
  storage.init();
  void* memory = kMemory == ListMemory::kShared ? &dynamic_shared<float4>() : global_list;
  const CandidateList<kMemory> list(storage, memory, round_up(size, 4));
  for (int i = Team::thread(); i < size; i += Team::kThreads) list.entries().set(i, scores[i], i);

  list.pick_best(size, 1);
  const int found = list.pick_best(size, k).count;
  list.keep_picks(found, found);
  Team::sync();
  for (int i = Team::thread(); i < found; i += Team::kThreads) picks[i] = list.entries().tags[i];
  *count = found;
}

template <ListMemory kMemory>
void expect_exact(std::initializer_list<int> sizes) {
  constexpr int kSharedBytes = 92 * 1024;
  std::mt19937 random(1);
  for (const int size : sizes) {
    for (const auto& [name, pattern] : kPatterns) {
      std::vector<float> scores(size);
      for (int i = 0; i < size; ++i) scores[i] = pattern(i, random);
      const DeviceArray<float> input(scores);
      const DeviceArray<std::byte> list(candidate_list_bytes(round_up(size, 4), 2051));
      const DeviceArray<int> picks(2051);
      const DeviceArray<int> count(1);
      for (const int k : {1, 40, 2051}) {
        launch_dependent<select_kernel<kMemory>, kSharedBytes>(current_device_facts(),
                                                               {1, Team::kThreads, kSharedBytes}, nullptr, input.data(),
                                                               size, k, list.data(), picks.data(), count.data());
        std::vector<int> got = picks.to_host();
        got.resize(count.to_host()[0]);
        ASSERT_EQ(got, best_by_sorting(scores, k)) << name << ", size " << size << ", k " << k;
      }
    }
  }
}

TEST_F(SelectTest, AListInSharedMemoryIsExact) { expect_exact<ListMemory::kShared>({1, 63, 2048, 2053, 6145, 11000}); }

TEST_F(SelectTest, AListInGlobalMemoryIsExactUpToItsCapacity) {
  expect_exact<ListMemory::kGlobal>({5, 14337, CandidateList<ListMemory::kGlobal>::kMaxCapacity});
}

// Counts the cuts whose shortlists could not hold k picks, would overflow, or do not lie end to end.
__global__ void check_cuts(int k, int num_blocks, int limit, int* faults) {
  const int share_tiles = 2 + blockIdx.x * blockIdx.x;
  const int first_tile = threadIdx.x * 7919 % share_tiles;
  const int num_tiles = (num_blocks * share_tiles - first_tile) / (1 + threadIdx.x % 64);
  if (first_tile + num_tiles <= share_tiles || num_tiles * kTileKeys <= k) return;

  const RowPieces row(first_tile, num_tiles, share_tiles, k, limit);
  int total = 0;
  bool good = true;
  for (int piece = 0; piece < row.count(); ++piece) {
    good &= row.offered_before(piece) == total && row.offered(piece) % 4 == 0;
    good &= row.offered(piece) <= row.size(piece) && row.size(piece) <= row.largest_size();
    total += row.offered(piece);
  }
  if (!good || total != row.total_offered() || total < k || total > limit) atomicAdd(faults, 1);
}

TEST_F(SelectTest, ShortlistsHoldKPicksAndFitTheirBound) {
  for (const int num_blocks : {2, 28, 132, kMaxBlocks}) {
    for (const int k : {1, 7, 512, 2048, 2051, 8192}) {
      const DeviceArray<int> faults(1);
      check_cuts<<<36, 256>>>(k, num_blocks, max_shortlists_size(k, num_blocks), faults.data());
      EXPECT_EQ(faults.to_host()[0], 0) << num_blocks << " blocks, k " << k;
    }
  }
}

}  // namespace
}  // namespace kvsieve::gpu
