#include "cpu/threads.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

namespace kvsieve {
namespace {

bool runs_each_task_once(int count, int num_threads) {
  std::vector<std::atomic<int>> runs(count);
  parallel_for(count, num_threads, [&](std::int64_t task) { ++runs[task]; });
  return std::ranges::all_of(runs, [](const auto& times) { return times == 1; });
}

TEST(Threads, EachTaskRunsOnce) {
  for (const int num_threads : {0, 1, 2, 7}) {
    for (const int count : {0, 1, 3, 1000}) EXPECT_TRUE(runs_each_task_once(count, num_threads));
  }
}

TEST(Threads, NoMoreThan512AreUsed) {
  EXPECT_EQ(thread_count(512), 512);
  EXPECT_EQ(thread_count(513), 512);
}

TEST(Threads, TasksRunAtOnce) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> arrived = 0;
  parallel_for(3, 3, [&](std::int64_t) {
    ++arrived;
    while (arrived < 3 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    EXPECT_EQ(arrived, 3);
  });
}

TEST(Threads, AnExceptionReachesTheCaller) {
  const auto fail = [](std::int64_t) { throw std::out_of_range("task"); };
  EXPECT_THROW(parallel_for(100, 4, fail), std::out_of_range);
  EXPECT_TRUE(runs_each_task_once(100, 4));
}

TEST(Threads, CallsMayOverlapAndNest) {
  parallel_for(16, 4, [](std::int64_t) { EXPECT_TRUE(runs_each_task_once(500, 3)); });
}

TEST(Threads, WorkInAForkedChild) {
  ASSERT_TRUE(runs_each_task_once(100, 4));
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(20);
    _exit(runs_each_task_once(100, 4) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Threads, TasksRunInTheDefaultFloatModeAndTheCallersIsKept) {
  std::fesetround(FE_UPWARD);
  parallel_for(8, 2, [](std::int64_t) { EXPECT_EQ(std::fegetround(), FE_TONEAREST); });
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace kvsieve
