// Drives the kernels' parallel loop for ThreadSanitizer. With an argument, it plants a race.
#include <chrono>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "common/cpu/workers.h"

namespace {

constexpr int kThreads = 4;
constexpr double kCostThatWakesAll = 1e9;

// Some helpers start only after the loop has returned, as they do in a busy pool.
bool RunRound(int round, bool plant_race) {
  std::vector<std::jthread> pool;
  jax_ops::Workers workers(kThreads, [&](std::function<void()> job) {
    const auto delay = std::chrono::microseconds(round % 3 == 0 ? 500 * pool.size() : 0);
    pool.emplace_back([job, delay] {
      std::this_thread::sleep_for(delay);
      job();
    });
  });
  const int tasks = 2 + round % 40;
  const bool throws = round % 5 == 0;
  // Plain memory, so that the sanitizer sees any access that the loop does not order.
  std::vector<int> of_tasks(tasks), of_workers(kThreads);
  bool caught = false;
  try {
    workers.ForEach(tasks, kCostThatWakesAll, [&](int64_t task, int worker) {
      // A slow task makes the caller give up spinning, and sleep.
      if (task == round % 7) std::this_thread::sleep_for(std::chrono::microseconds(300));
      ++of_tasks[task];
      ++of_workers[plant_race ? 0 : worker];
      if (throws && task % 2 == 1) throw std::runtime_error("from a task");
    });
  } catch (const std::runtime_error&) {
    caught = true;
  }
  return caught == throws && of_tasks == std::vector<int>(tasks, 1) &&
         std::reduce(of_workers.begin(), of_workers.end()) == tasks;
}

}  // namespace

int main(int count, char**) {
  for (int round = 0; round < 500; ++round) {
    if (!RunRound(round, count > 1)) return 1;
  }
}
