// Selection beside a kernel that holds SMs, as an engine's do. PyTorch cannot launch one.
#include <cstdint>
#include <cstring>
#include <random>
#include <string>

#include "cuda_support.cuh"
#include "formats/paged_cache.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve::gpu {
namespace {

constexpr int kPageSize = 64;
constexpr int kPages = 1024;
constexpr int kLength = kPages * kPageSize;
constexpr int kK = 2048;
constexpr std::uint8_t kOne = 0x38;  // in E4M3

// Keys in order, whose scores are the keys' scales.
struct Problem {
  std::vector<float> scores;
  std::vector<std::uint8_t> cache = std::vector<std::uint8_t>(kLength * Fp8Key::kBytes);
  std::vector<std::uint8_t> q = std::vector<std::uint8_t>(Fp8Key::kDim);
  std::vector<int> table = std::vector<int>(kPages);

  Problem() {
    std::mt19937 random(2);
    const PagedCache pages{cache.data(),
                           kPageSize * Fp8Key::kBytes,
                           kPages,
                           6,
                           cache.data() + kPageSize * Fp8Key::kDim,
                           kPageSize * Fp8Key::kBytes};
    for (int slot = 0; slot < kLength; ++slot) {
      scores.push_back(std::normal_distribution<float>()(random));
      *pages.values(slot) = kOne;
      std::memcpy(pages.scale(slot), &scores.back(), sizeof(float));
    }
    q[0] = kOne;
    std::iota(table.begin(), table.end(), 0);
  }
};

// Of several lengths, so that blocks have pieces of two rows, and whole ones. Short rows post their scores.
std::vector<int> lengths_of(const std::string& way) {
  if (way == "short") return {8192, 3000, 8000, 2100, 5000};
  return {kLength, 9000, kLength - 77, 2100, 30'000};
}
constexpr int kRows = 5;

struct DeviceProblem {
  static constexpr Device kDevice{DeviceType::kCuda, 0};

  DeviceArray<float> scores;
  DeviceArray<std::uint8_t> cache;
  DeviceArray<std::uint8_t> q;
  DeviceArray<int> table;
  DeviceArray<float> weights{std::vector{1.0F}};
  DeviceArray<int> lengths;
  DeviceArray<int> q_indptr{std::vector{0, kRows}};
  DeviceArray<int> out{kRows * kK};
  DeviceArray<std::byte> workspace{index_topk_workspace_bytes(kDevice, kK)};

  DeviceProblem(const Problem& problem, const std::vector<int>& row_lengths)
      : scores(problem.scores), cache(problem.cache), q(problem.q), table(problem.table), lengths(row_lengths) {}

  // The same for every row.
  static Tensor repeated(const void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
    Tensor tensor = contiguous(data, dtype, shape, kDevice);
    tensor.strides[0] = 0;
    return tensor;
  }

  void run(const std::string& way, const Stream& stream, bool workspace_is_clean) const {
    const Context context{stream.handle, workspace.data(), workspace.bytes(), workspace_is_clean};
    const Tensor own_lengths = contiguous(lengths.data(), DType::kInt32, {kRows}, kDevice);
    const Tensor picks = contiguous(out.data(), DType::kInt32, {kRows, kK}, kDevice);
    if (way == "topk")
      return topk({repeated(scores.data(), DType::kFloat32, {kRows, kLength}), own_lengths}, kK, {picks}, context);

    const bool is_grouped = way == "grouped";
    IndexerInputs inputs{repeated(q.data(), DType::kFloat8E4M3, {kRows, 1, Fp8Key::kDim}),
                         contiguous(cache.data(), DType::kUInt8, {kPages, kPageSize, 1, Fp8Key::kBytes}, kDevice),
                         repeated(weights.data(), DType::kFloat32, {kRows, 1}), own_lengths,
                         repeated(table.data(), DType::kInt32, {is_grouped ? 1 : kRows, kPages})};
    if (is_grouped) inputs.q_indptr = contiguous(q_indptr.data(), DType::kInt32, {2}, kDevice);
    Context budgeted = context;
    budgeted.max_sms = is_grouped ? 32 : 0;  // so few rows would otherwise run as decode
    if (is_grouped) inputs.max_seq_len = kLength;
    index_topk(inputs, kK, {picks}, budgeted);
  }
};

class EngineTest : public CudaTest, public testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Ways, EngineTest, testing::Values("decode", "short", "grouped", "topk"));

struct HogFlags {
  int started[1024];
  int release;
  int gave_up;
};

// Keeps its SM until the host releases it, or for a few seconds.
__global__ void hog(volatile HogFlags* flags) {
  flags->started[blockIdx.x] = 1;
  const long long start = clock64();
  while (flags->release == 0) {
    if (clock64() - start > 8'000'000'000LL) {
      flags->gave_up = 1;
      return;
    }
    __nanosleep(20'000);
  }
}

TEST_P(EngineTest, FinishesWhileAnotherKernelHoldsAllButOneSm) {
  const Problem problem;
  std::vector<int> expected;
  for (const int length : lengths_of(GetParam())) {
    const std::vector<int> best = best_by_sorting({problem.scores.begin(), problem.scores.begin() + length}, kK);
    expected.insert(expected.end(), best.begin(), best.end());
  }
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0), "querying shared memory");
  check(cudaFuncSetAttribute(hog, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing the hog");
  const int held_sms = current_device_facts().num_sms - 1;
  HogFlags* pinned = nullptr;
  check(cudaMallocHost(&pinned, sizeof(HogFlags)), "cudaMallocHost");
  volatile HogFlags* flags = pinned;

  for_each_setup([&](bool clean) {
    const DeviceProblem device(problem, lengths_of(GetParam()));
    const Stream ours;
    const Stream theirs;
    device.run(GetParam(), ours, clean);  // CUDA may wait for an idle device to load a kernel
    check(cudaDeviceSynchronize(), "warming up");
    fill(device.out, 0x55);
    *pinned = {};

    hog<<<held_sms, 1, shared_bytes, theirs.handle>>>(flags);
    check(cudaGetLastError(), "launching the hog");
    for (int block = 0; block < held_sms; ++block) {
      while (flags->started[block] == 0 && cudaStreamQuery(theirs.handle) == cudaErrorNotReady) continue;
    }
    device.run(GetParam(), ours, clean);
    check(cudaStreamSynchronize(ours.handle), "index_topk");
    flags->release = 1;

    EXPECT_EQ(device.out.to_host(), expected);
    EXPECT_EQ(pinned->gave_up, 0);

    // The blocks could not wait for each other, and left the workspace clean all the same.
    check(cudaDeviceSynchronize(), "the hog");
    fill(device.out, 0x55);
    device.run(GetParam(), ours, true);
    check(cudaDeviceSynchronize(), "the call after");
    EXPECT_EQ(device.out.to_host(), expected);
  });
  cudaFreeHost(pinned);
}

}  // namespace
}  // namespace kvsieve::gpu
