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
__global__ void select_kernel(const float* scores, int size, int k, int* picks, int* count) {
  __shared__ SelectStorage storage;
  storage.init();
  const CandidateList list(storage, &dynamic_shared<float4>(), round_up(size, 4));
  for (int i = Team::thread(); i < size; i += Team::kThreads) list.entries().set(i, scores[i], i);

  list.pick_best(size, 1);
  const int found = list.pick_best(size, k).count;
  list.keep_picks(found);
  Team::sync();
  for (int i = Team::thread(); i < found; i += Team::kThreads) picks[i] = list.entries().tags[i];
  *count = found;
}

TEST_F(SelectTest, AListIsExact) {
  constexpr int kSharedBytes = 88 * 1024;
  std::mt19937 random(1);
  for (const int size : {1, 63, 2048, 2053, 6145, 10500}) {
    for (const auto& [name, pattern] : kPatterns) {
      std::vector<float> scores(size);
      for (int i = 0; i < size; ++i) scores[i] = pattern(i, random);
      const DeviceArray<float> input(scores);
      const DeviceArray<int> picks(2051);
      const DeviceArray<int> count(1);
      for (const int k : {1, 40, 2051}) {
        launch_dependent<select_kernel, kSharedBytes>(current_device_facts(), {1, Team::kThreads, kSharedBytes},
                                                      nullptr, input.data(), size, k, picks.data(), count.data());
        std::vector<int> got = picks.to_host();
        got.resize(count.to_host()[0]);
        ASSERT_EQ(got, best_by_sorting(scores, k)) << name << ", size " << size << ", k " << k;
      }
    }
  }
}

// Counts the scores that lie outside the range of the bin that they were counted in.
__global__ void check_bins(const float* scores, int size, int* faults) {
  __shared__ SelectStorage storage;
  storage.init();
  for (int i = 0; i < size; ++i) {
    Team::sync();
    if (Team::thread() == 0) FixedBins::count(storage.histogram, scores[i]);
    Team::sync();
    const int4 sizes = storage.take_own_bins();
    if (sum_of(sizes) == 0) continue;
    const ScoreRange range = range_of_bin(FixedBins{}, 4 * Team::thread() + sizes.y + 2 * sizes.z + 3 * sizes.w);
    if (scores[i] < range.low || scores[i] > range.high) atomicAdd(faults, 1);
  }
}

TEST_F(SelectTest, ScoresAtTheEdgesOfBinsAreCountedWhereTheyAreLookedFor) {
  std::vector<float> scores{0.0F, -0.0F, INFINITY, -INFINITY};
  for (std::uint32_t bits = 1; bits < 0x7f800000; bits = (bits | 0x1ffff) + 1) {
    for (const float edge : {std::bit_cast<float>(bits), std::bit_cast<float>(bits - 1)})
      scores.insert(scores.end(), {edge, -edge});
  }
  const DeviceArray<float> input(scores);
  const DeviceArray<int> faults(1);
  check_bins<<<1, Team::kThreads>>>(input.data(), static_cast<int>(scores.size()), faults.data());
  EXPECT_EQ(faults.to_host()[0], 0);
}

}  // namespace
}  // namespace kvsieve::gpu
