// index_topk beside the kinds of kernel that an engine runs, which PyTorch cannot launch.
#include <cstdint>
#include <cstring>
#include <random>

#include "common/launch.cuh"
#include "common/paged_cache.h"
#include "common/ptx.cuh"
#include "cuda_support.cuh"
#include "host_support.h"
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
  std::vector<std::uint8_t> cache = std::vector<std::uint8_t>(kLength * kFp8KeyBytes);
  std::vector<std::uint8_t> q = std::vector<std::uint8_t>(kHeadDim);
  std::vector<int> table = std::vector<int>(kPages);

  Problem() {
    std::mt19937 random(2);
    const PagedCache pages{cache.data(),
                           kPageSize * kFp8KeyBytes,
                           kPages,
                           6,
                           cache.data() + kPageSize * kHeadDim,
                           kPageSize * kFp8KeyBytes};
    for (int slot = 0; slot < kLength; ++slot) {
      scores.push_back(std::normal_distribution<float>()(random));
      *pages.values(slot) = kOne;
      std::memcpy(pages.scale(slot), &scores.back(), sizeof(float));
    }
    q[0] = kOne;
    std::iota(table.begin(), table.end(), 0);
  }
};

struct Stream {
  cudaStream_t handle = nullptr;
  Stream() { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking), "creating a stream"); }
  ~Stream() { cudaStreamDestroy(handle); }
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

  void run(const Stream& stream, bool workspace_is_clean) const {
    const IndexerInputs inputs{contiguous(q.data(), DType::kFloat8E4M3, {1, 1, kHeadDim}, kDevice),
                               contiguous(cache.data(), DType::kUInt8, {kPages, kPageSize, 1, kFp8KeyBytes}, kDevice),
                               contiguous(weights.data(), DType::kFloat32, {1, 1}, kDevice),
                               contiguous(lengths.data(), DType::kInt32, {1}, kDevice),
                               contiguous(table.data(), DType::kInt32, {1, kPages}, kDevice)};
    index_topk(inputs, kK, {contiguous(out.data(), DType::kInt32, {1, kK}, kDevice)},
               {stream.handle, workspace.data(), workspace.bytes(), workspace_is_clean});
  }
};

template <class T>
void fill(const DeviceArray<T>& array, int byte) {
  check(cudaMemset(array.data(), byte, array.bytes()), "cudaMemset");
  check(cudaDeviceSynchronize(), "cudaMemset");
}

class EngineTest : public CudaTest {
 protected:
  // Calls test(workspace_is_clean) on each back end that the card runs, with both kinds of workspace.
  template <class Test>
  static void for_each_setup(Test test) {
    for (const char* backend : {"hopper", "portable"}) {
      if (std::strcmp(backend, "hopper") == 0 && current_device_facts().compute_capability != 90) continue;
      const ScopedSwitch forced("KVSIEVE_BACKEND", backend);
      for (const bool clean : {true, false}) {
        SCOPED_TRACE(testing::Message() << backend << (clean ? ", clean workspace" : ", dirty workspace"));
        test(clean);
      }
    }
  }
};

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

struct LateCopy {
  void* target;
  const void* source;
  std::size_t bytes;
};

// Lets the next kernel launch at once, and only writes a millisecond later.
__global__ void write_late(LateCopy copy) {
  ptx::let_next_kernel_launch();
  const long long start = clock64();
  while (clock64() - start < 2'000'000) continue;
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < copy.bytes / 4; i += gridDim.x * blockDim.x) {
    static_cast<int*>(copy.target)[i] = static_cast<const int*>(copy.source)[i];
  }
}

TEST_F(EngineTest, WaitsForAKernelThatWritesItsInputsLate) {
  const Problem problem;
  const std::vector<int> expected = best_by_sorting(problem.scores, kK);
  const DeviceProblem good(problem);

  for_each_setup([&](bool clean) {
    const DeviceProblem device(problem);
    const Stream stream;
    const auto check_late = [&](const char* name, const auto& target, const auto& source) {
      fill(target, 0);
      fill(device.out, 0x55);
      if (!clean) fill(device.workspace, 0x55);
      write_late<<<8, 256, 0, stream.handle>>>({target.data(), source.data(), source.bytes()});
      device.run(stream, clean);
      EXPECT_EQ(device.out.to_host(), expected) << name;
    };
    device.run(stream, clean);  // loads the kernels, which would otherwise hide the race
    check(cudaDeviceSynchronize(), "warming up");
    check_late("lengths", device.lengths, good.lengths);
    check_late("table", device.table, good.table);
    check_late("keys", device.cache, good.cache);
    check_late("query", device.q, good.q);
    check_late("weights", device.weights, good.weights);
  });
}

}  // namespace
}  // namespace kvsieve::gpu
