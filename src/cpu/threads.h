// The CPU back end's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace kvsieve {

// The number of threads that Context::num_threads stands for: 0 means one for each core that the process may use.
int thread_count(int num_threads);

// Runs task(0) to task(count - 1), started in that order, on at most thread_count(num_threads) threads, the caller's
// among them. Every task runs in the default floating-point mode (round to nearest, subnormals kept), whatever its
// thread had set. If a task throws, later ones may be skipped, and the first exception is rethrown here once the
// running ones have ended. Safe from several threads at once, from inside a task and after fork.
void parallel_for(std::int64_t count, int num_threads, const std::function<void(std::int64_t)>& task);

}  // namespace kvsieve
