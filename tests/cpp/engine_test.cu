// index_topk beside a kernel that holds SMs, as an engine's do. PyTorch cannot launch one.
#include <cstdint>
#include <cstring>
#include <random>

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

// One row over the whole cache, in order, whose scores are the keys' scales.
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

struct DeviceProblem {
  static constexpr Device kDevice{DeviceType::kCuda, 0};

  DeviceArray<std::uint8_t> cache;
  DeviceArray<std::uint8_t> q;
  DeviceArray<int> table;
  DeviceArray<float> weights{std::vector{1.0F}};
  DeviceArray<int> lengths{std::vector{kLength}};
  DeviceArray<int> out{kK};
  DeviceArray<std::byte> workspace{index_topk_workspace_bytes(kDevice, kK)};

  explicit DeviceProblem(const Problem& problem) : cache(problem.cache), q(problem.q), table(problem.table) {}

  // A dirty workspace is the default.
  void run(const Stream& stream, bool workspace_is_clean) const {
    const IndexerInputs inputs{contiguous(q.data(), DType::kFloat8E4M3, {1, 1, Fp8Key::kDim}, kDevice),
                               contiguous(cache.data(), DType::kUInt8, {kPages, kPageSize, 1, Fp8Key::kBytes}, kDevice),
                               contiguous(weights.data(), DType::kFloat32, {1, 1}, kDevice),
                               contiguous(lengths.data(), DType::kInt32, {1}, kDevice),
                               contiguous(table.data(), DType::kInt32, {1, kPages}, kDevice)};
    Context context{stream.handle, workspace.data(), workspace.bytes()};
    context.workspace_is_clean |= workspace_is_clean;
    index_topk(inputs, kK, {contiguous(out.data(), DType::kInt32, {1, kK}, kDevice)}, context);
  }
};

class EngineTest : public CudaTest {};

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

TEST_F(EngineTest, FinishesWhileAnotherKernelHoldsAllButOneSm) {
  const Problem problem;
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0), "querying shared memory");
  check(cudaFuncSetAttribute(hog, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing the hog");
  const int held_sms = current_device_facts().num_sms - 1;
  HogFlags* pinned = nullptr;
  check(cudaMallocHost(&pinned, sizeof(HogFlags)), "cudaMallocHost");
  volatile HogFlags* flags = pinned;

  for_each_setup([&](bool clean) {
    const DeviceProblem device(problem);
    const Stream ours;
    const Stream theirs;
    device.run(ours, clean);  // CUDA may wait for an idle device to load a kernel
    check(cudaDeviceSynchronize(), "warming up");
    fill(device.out, 0x55);
    *pinned = {};

    hog<<<held_sms, 1, shared_bytes, theirs.handle>>>(flags);
    check(cudaGetLastError(), "launching the hog");
    for (int block = 0; block < held_sms; ++block) {
      while (flags->started[block] == 0 && cudaStreamQuery(theirs.handle) == cudaErrorNotReady) continue;
    }
    device.run(ours, clean);
    check(cudaStreamSynchronize(ours.handle), "index_topk");
    flags->release = 1;

    EXPECT_EQ(device.out.to_host(), best_by_sorting(problem.scores, kK));
    EXPECT_EQ(pinned->gave_up, 0);
  });
  cudaFreeHost(pinned);
}

}  // namespace
}  // namespace kvsieve::gpu
