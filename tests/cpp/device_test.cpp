#include "cuda/device.h"

#include <gtest/gtest.h>

#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

TEST(BackendChoice, HopperServesComputeCapability90Alone) {
  EXPECT_EQ(choose_gpu_backend("call", 90, nullptr), Backend::kHopper);
  EXPECT_EQ(choose_gpu_backend("call", 90, ""), Backend::kHopper);
  for (const int capability : {80, 86, 89, 100, 120}) {
    EXPECT_EQ(choose_gpu_backend("call", capability, nullptr), Backend::kPortable);
  }
}

TEST(BackendChoice, TheSwitchForcesOnlyWhatTheGpuCanRun) {
  EXPECT_EQ(choose_gpu_backend("call", 90, "portable"), Backend::kPortable);
  EXPECT_EQ(choose_gpu_backend("call", 90, "hopper"), Backend::kHopper);
  EXPECT_EQ(message_of([] { choose_gpu_backend("call", 89, "hopper"); }),
            "call: KVSIEVE_BACKEND=hopper needs compute capability 9.0, but the GPU has 8.9");
  EXPECT_EQ(message_of([] { choose_gpu_backend("call", 90, "cpu"); }),
            "call: KVSIEVE_BACKEND is 'cpu', expected hopper or portable");
}

TEST(BackendChoice, AGpuBeforeAmpereIsRefused) {
  EXPECT_EQ(message_of([] { choose_gpu_backend("call", 75, "portable"); }),
            "call: the GPU has compute capability 7.5, expected 8.0 (Ampere) or later");
}

TEST(BackendChoice, TheSwitchLeavesCpuTensorsAlone) {
  const ScopedSwitch forced("KVSIEVE_BACKEND", "portable");
  EXPECT_STREQ(backend_name({}), "cpu");
  EXPECT_EQ(index_topk_workspace_bytes({}), 0U);
}

TEST(BackendChoice, ABuildWithoutCudaSaysSo) {
  if (kWithCuda) GTEST_SKIP() << "this build has CUDA";
  EXPECT_STREQ(build_info().cuda_version, "");
  EXPECT_NE(message_of([] { backend_name({DeviceType::kCuda, 0}); }).find("built without CUDA"), std::string::npos);
}

}  // namespace
}  // namespace kvsieve
