#include "common/cpu/workers.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace jax_ops {
namespace {

// Nanoseconds of work that repay waking a thread.
constexpr double kWakeCost = 50e3;

// Streaming stores are the only ones that x86 does not keep in order by itself.
void FinishStores() {
#ifdef __x86_64__
  asm volatile("sfence" ::: "memory");
#endif
}

// The caller takes tasks like any helper, and then waits only for tasks that are running. A helper
// that the pool starts late finds none left, so a busy pool cannot deadlock the loop.
class Loop {
 public:
  Loop(int64_t tasks, const std::function<void(int64_t, int)>& task) : tasks_(tasks), task_(task) {
    std::fegetenv(&environment_);
  }

  // Helpers flush subnormals as the caller does, or results would depend on who ran a task.
  void Help(int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    Work(worker);
    std::fesetenv(&own);
  }

  void Work(int worker) {
    int64_t finished = 0;
    for (int64_t index; (index = next_.fetch_add(1)) < tasks_; ++finished) {
      try {
        task_(index, worker);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
    }
    FinishStores();
    if (finished && done_.fetch_add(finished) + finished == tasks_) {
      const std::lock_guard lock(mutex_);
      all_done_.notify_one();
    }
  }

  void Wait() {
    // The last task usually ends sooner than a sleeping thread would wake.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (done_ < tasks_ && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    all_done_.wait(lock, [this] { return done_ == tasks_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  const std::function<void(int64_t, int)>& task_;  // Valid while a task is unfinished.
  std::fenv_t environment_;
  std::atomic<int64_t> next_ = 0, done_ = 0;
  std::mutex mutex_;
  std::condition_variable all_done_;
  std::exception_ptr error_;
};

}  // namespace

void Workers::ForEach(int64_t tasks, double cost, const std::function<void(int64_t, int)>& task) {
  ForEachOn(cost / kWakeCost, tasks, task);
}

void Workers::ForEachOn(double wanted, int64_t tasks,
                        const std::function<void(int64_t, int)>& task) {
  const int threads = std::min({double(count_), double(tasks), wanted});
  if (threads <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    FinishStores();
    return;
  }
  const auto loop = std::make_shared<Loop>(tasks, task);
  for (int worker = 1; worker < threads; ++worker) {
    schedule_([loop, worker] { loop->Help(worker); });
  }
  loop->Work(0);
  loop->Wait();
}

}  // namespace jax_ops
