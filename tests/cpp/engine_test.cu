// index_topk beside the kinds of kernel that an engine runs, which PyTorch cannot launch.
#include <cstdint>
#include <cstring>
#include <random>

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda_support.cuh"
#include "formats/paged_cache.h"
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

  // A dirty workspace is the default.
  void run(const Stream& stream, bool workspace_is_clean) const {
    const IndexerInputs inputs{contiguous(q.data(), DType::kFloat8E4M3, {1, 1, kHeadDim}, kDevice),
                               contiguous(cache.data(), DType::kUInt8, {kPages, kPageSize, 1, kFp8KeyBytes}, kDevice),
                               contiguous(weights.data(), DType::kFloat32, {1, 1}, kDevice),
                               contiguous(lengths.data(), DType::kInt32, {1}, kDevice),
                               contiguous(table.data(), DType::kInt32, {1, kPages}, kDevice)};
    Context context{stream.handle, workspace.data(), workspace.bytes()};
    context.workspace_is_clean |= workspace_is_clean;
    index_topk(inputs, kK, {contiguous(out.data(), DType::kInt32, {1, kK}, kDevice)}, context);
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

// As other libraries' kernels do, it reads before its wait what the kernel before the last one wrote.
__global__ void read_early(const int* source, int* target) {
  *target = *static_cast<const volatile int*>(source);
  wait_for_earlier_kernels();
}

TEST_F(EngineTest, ReleasesTheNextKernelOnlyAfterItsOwnWait) {
  constexpr Device kDevice = DeviceProblem::kDevice;
  const Problem problem;
  const DeviceArray<int> value(std::vector{42});
  const DeviceArray<int> written(1);
  const DeviceArray<int> read(1);
  const DeviceArray<std::byte> inputs(1 << 20);
  const DeviceArray<std::byte> outputs(1 << 20);
  const DeviceArray<std::byte> scratch(attention_workspace_bytes(kDevice));
  fill(inputs, 0);
  const auto in = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return contiguous(inputs.data(), dtype, shape, kDevice);
  };
  const auto out = [&](int part, DType dtype, std::initializer_list<std::int64_t> shape) {
    return contiguous(outputs.data() + (part << 18), dtype, shape, kDevice);
  };

  for_each_setup([&](bool clean) {
    const DeviceProblem device(problem);
    const Stream stream;
    const Context context{stream.handle, scratch.data(), scratch.bytes()};
    const auto check_release = [&](const char* name, const auto& call) {
      for (int round = 0; round < 2; ++round) {  // the first loads the kernels, which hides the race
        fill(written, 0);
        write_late<<<1, 32, 0, stream.handle>>>({written.data(), value.data(), sizeof(int)});
        call();
        launch_dependent<read_early>(current_device_facts(), {}, stream.handle, written.data(), read.data());
        check(cudaDeviceSynchronize(), name);
        EXPECT_EQ(read.to_host()[0], 42) << name;
      }
    };
    check_release("index_topk", [&] { device.run(stream, clean); });
    for (const int width : {100, 3000, 8000, 20000}) {
      check_release("topk",
                    [&] { topk({in(DType::kFloat32, {1, width})}, 80, {out(0, DType::kInt32, {1, 80})}, context); });
    }
    for (const int heads : {16, 64}) {
      for (const int k : {64, 512}) {
        check_release("sparse_mla_attention", [&] {
          sparse_mla_attention({.q_nope = in(DType::kBFloat16, {1, heads, 512}),
                                .keys = {.ckv = in(DType::kBFloat16, {1, 64, 512}), .slots = in(DType::kInt32, {1, k})},
                                .sm_scale = 1.0,
                                .batch_invariant = k == 64},
                               {out(0, DType::kBFloat16, {1, heads, 512}), out(1, DType::kFloat32, {1, heads})},
                               context);
        });
      }
    }
    check_release("prepare_queries", [&] {
      prepare_queries(
          in(DType::kInt32, {1}), {in(DType::kFloat32, {1, 32, 2})},
          {in(DType::kFloat32, {1, 1, 128}), in(DType::kFloat32, {1, 1})},
          {out(0, DType::kFloat8E4M3, {1, 1, 128}), {}, out(1, DType::kFloat32, {1, 1}), out(2, DType::kInt32, {1})},
          context);
    });
    check_release("store_mla_tokens", [&] {
      store_mla_tokens(out(0, DType::kUInt8, {1, 1, 656}), in(DType::kFloat32, {1, 512}), in(DType::kFloat32, {1, 64}),
                       in(DType::kInt32, {1}), ScaleRounding::kNone, context);
    });
    check_release("gather_mla_tokens", [&] {
      gather_mla_tokens(in(DType::kUInt8, {1, 1, 656}), in(DType::kInt32, {1}), out(0, DType::kBFloat16, {1, 576}),
                        context);
    });
    check_release("prepare_mla", [&] {
      prepare_mla(in(DType::kInt32, {1}),
                  {.q_pe = in(DType::kFloat32, {1, 1, 64}),
                   .ckv = in(DType::kFloat32, {1, 512}),
                   .cache = out(0, DType::kUInt8, {1, 1, 584}),
                   .slots = in(DType::kInt32, {1}),
                   .table = in(DType::kFloat32, {1, 32, 2})},
                  out(1, DType::kFloat32, {1, 1, 64}), context);
    });
  });
}

}  // namespace
}  // namespace kvsieve::gpu
