// Parallel loops on XLA's thread pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "common/dtypes.h"

namespace jax_ops {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t threads, Schedule schedule)
      : count_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  int count() const { return count_; }

  // Runs task(index, worker) for each index below `tasks`, and returns when all are done. No two
  // tasks run at once with the same `worker`, which is below count().
  //
  // `cost` estimates the whole loop in nanoseconds on one core. It decides only how many threads
  // are woken: a kernel cuts its work by the problem's size, so results do not depend on them.
  void ForEach(int64_t tasks, double cost, const std::function<void(int64_t, int)>& task);
  // The same, for a kernel that knows better how many threads its loop repays.
  void ForEachOn(double wanted, int64_t tasks, const std::function<void(int64_t, int)>& task);

  // Runs body(begin, end, worker) over [0, items), where each costs about `item_cost` nanoseconds.
  // The ranges start at multiples of `grain`.
  template <typename Body>
  void ForRanges(int64_t items, double item_cost, Body&& body, int64_t grain = 1) {
    const int64_t step = RoundUp(kTaskCost / std::max(item_cost, 0.01) + 1, grain);
    ForEach(CeilDiv(items, step), items * item_cost, [&](int64_t task, int worker) {
      body(task * step, std::min(items, (task + 1) * step), worker);
    });
  }

 private:
  static constexpr double kTaskCost = 30e3;

  int count_;
  Schedule schedule_;
};

}  // namespace jax_ops
