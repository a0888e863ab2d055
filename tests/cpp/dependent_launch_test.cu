// Every kernel waits for the one before it, and releases the one after it only then. PyTorch cannot test this, since
// its kernels never release the next one early.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda_support.cuh"
#include "kernel_cases.h"

namespace kvsieve::gpu {
namespace {

constexpr int kJunk = 0x55555555;
constexpr int kJunkWords = 4096;  // more than a workspace has counters

struct LateWrites {
  uint4* memory;
  const uint4* image;
  std::size_t count;
  int* dirty_workspace;  // or null
  int* flag;
};

// Lets the next kernel launch at once, and only writes a millisecond later. It leaves nearly all SMs free.
__global__ void write_late(LateWrites writes) {
  ptx::let_next_kernel_launch();
  const long long start = clock64();
  while (clock64() - start < 2'000'000) continue;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned threads = gridDim.x * blockDim.x;
  for (std::size_t i = thread; i < writes.count; i += threads) writes.memory[i] = writes.image[i];
  if (writes.dirty_workspace != nullptr) {
    for (unsigned i = thread; i < kJunkWords; i += threads) writes.dirty_workspace[i] = kJunk;
  }
  if (thread == 0) *writes.flag = 1;
}

// As other libraries' kernels do, it reads before its wait what the kernel before the last one wrote.
__global__ void read_early(const int* flag, int* seen) {
  *seen = *static_cast<const volatile int*>(flag);
  wait_for_earlier_kernels();
}

class DependentLaunch : public CudaTest, public testing::WithParamInterface<cases::Case> {};

// The kernel before the call writes all of its tensors, the poison in its outputs too. So a read before the wait finds
// stale bytes, and a write before it is overwritten. Stale zeros make wrong results, and stale 0x7f's false faults.
TEST_P(DependentLaunch, WaitsAndOnlyThenReleases) {
  constexpr Device kDevice{DeviceType::kCuda, 0};
  static const DeviceArray<std::byte> workspace(
      std::max(index_topk_workspace_bytes(kDevice, 512), attention_workspace_bytes(kDevice)));
  const DeviceArray<std::uint8_t> memory(cases::Arena::kCapacity);
  cases::Arena arena(memory.data(), kDevice);
  const cases::Call call = GetParam().make(arena);
  const DeviceArray<std::uint8_t> image(arena.image());
  const DeviceArray<int> flag(1);
  const DeviceArray<int> seen(1);
  const Stream stream;

  for_each_setup([&](bool clean) {
    const LateWrites writes{reinterpret_cast<uint4*>(memory.data()), reinterpret_cast<const uint4*>(image.data()),
                            image.bytes() / sizeof(uint4), clean ? nullptr : reinterpret_cast<int*>(workspace.data()),
                            flag.data()};
    const auto run = [&](int stale_byte, bool pauses) {
      fill(memory, stale_byte);
      fill(workspace, 0);
      fill(flag, 0);
      write_late<<<8, 256, 0, stream.handle>>>(writes);
      if (pauses) check(cudaDeviceSynchronize(), "writing the tensors");
      call({stream.handle, workspace.data(), workspace.bytes(), clean});
      launch_dependent<read_early>(current_device_facts(), {}, stream.handle, flag.data(), seen.data());
      EXPECT_EQ(seen.to_host()[0], 1) << "the next kernel was released early";
      EXPECT_NO_THROW(check_errors());
      return memory.to_host(image.bytes());
    };
    // This run also loads the kernels, which would hide a race.
    const std::vector<std::uint8_t> expected = run(0, true);
    ASSERT_EQ(expected != arena.image(), GetParam().writes);
    for (const int stale_byte : {0, 0x7f, 0}) {
      ASSERT_TRUE(run(stale_byte, false) == expected) << "a kernel did not wait; the stale bytes were " << stale_byte;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, DependentLaunch, testing::ValuesIn(cases::every_case()), testing::PrintToStringParamName());

}  // namespace
}  // namespace kvsieve::gpu
