#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>

// What `#pragma omp parallel` calls; GNU's, LLVM's and Intel's runtimes all export it. The reference is weak, so it is
// null unless the process has loaded one of them, as PyTorch does.
extern "C" [[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(  // NOLINT(readability-identifier-naming)
    void (*body)(void*), void* argument, unsigned num_threads, unsigned flags);
#endif

namespace kvsieve {
namespace {

constexpr int kMaxThreads = 512;

// Hands out tasks, one at a time, to every thread that calls drain().
class TaskQueue {
 public:
  TaskQueue(std::int64_t count, const std::function<void(std::int64_t)>& task) : count_(count), task_(&task) {}

  void drain() noexcept {
    std::fenv_t saved_mode;
    std::fegetenv(&saved_mode);
    std::fesetenv(FE_DFL_ENV);
    try {
      for (std::int64_t index = take(); index < count_; index = take()) (*task_)(index);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    std::fesetenv(&saved_mode);
  }

  // Call once every drain() has returned.
  void rethrow_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // Relaxed: an order between one task and the next would hide their races from ThreadSanitizer.
  std::int64_t take() { return next_.fetch_add(1, std::memory_order_relaxed); }

  std::int64_t count_;
  const std::function<void(std::int64_t)>* task_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

#ifdef __linux__

// Whether this process was forked, and has not called exec since, before the library was loaded.
bool loaded_after_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;  // the name is field 2 and the flags are field 9
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// In a forked child GNU's OpenMP runtime waits for ever for the threads that it had in the parent.
std::atomic<bool> forked = loaded_after_fork() || pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0;

// OpenMP's threads spin for milliseconds after each parallel region, so threads of our own would have to share their
// cores. Borrow them instead, and always the whole team: the runtime ends the threads that a region leaves out.
bool drain_on_openmp(TaskQueue& queue, int num_threads) {
  if (GOMP_parallel == nullptr || forked) return false;
  GOMP_parallel([](void* shared) { static_cast<TaskQueue*>(shared)->drain(); }, &queue,
                static_cast<unsigned>(num_threads), 0);
  return true;
}

#else

bool drain_on_openmp(TaskQueue& /*queue*/, int /*num_threads*/) { return false; }

#endif

// The threads end with the call, which leaves nothing to share between calls or to repair after a fork.
void drain_on_new_threads(TaskQueue& queue, int num_threads) {
  std::vector<std::thread> threads;
  for (int i = 1; i < num_threads; ++i) {
    try {
      threads.emplace_back([&queue] { queue.drain(); });
    } catch (const std::exception&) {
      break;  // the system has no more threads to give: those that started do all of the work
    }
  }
  queue.drain();
  for (std::thread& thread : threads) thread.join();
}

int num_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int thread_count(int num_threads) { return std::clamp(num_threads > 0 ? num_threads : num_cores(), 1, kMaxThreads); }

void parallel_for(std::int64_t count, int num_threads, const std::function<void(std::int64_t)>& task) {
  TaskQueue queue(count, task);
  const int threads = count > 1 ? thread_count(num_threads) : 1;
  if (threads == 1) {
    queue.drain();
  } else if (!drain_on_openmp(queue, threads)) {
    drain_on_new_threads(queue, static_cast<int>(std::min<std::int64_t>(threads, count)));
  }
  queue.rethrow_error();
}

}  // namespace kvsieve
