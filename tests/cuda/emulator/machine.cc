#include "machine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "banks.h"
#include "common/cpu/scratch.h"
#include "fiber.h"

namespace jax_ops::emulator {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostSharedBytes = 99 * 1024;  // The least that any card from sm_80 on allows.
constexpr int kMostTuringBytes = 48 * 1024;  // Launches ask sm_75 for no more than its default.
constexpr size_t kStackBytes = 32 * 1024 + 64;
constexpr size_t kCopyBytes = 16;

struct Copy {
  void* to;
  const void* from;
  int64_t group;
};

struct Thread {
  enum State { kReady, kAtRendezvous, kAtBarrier, kDone } state;
  Fiber fiber;
  WarpOperation operation;
  void* data;
  std::vector<Copy> copies;
  int64_t groups;
};

class Machine {
 public:
  Machine(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel)
      : kernel(kernel), shared_bytes(shared_bytes), threads_(threads), shared_(shared_bytes) {
    place = {0, 0, blocks, shared_.data(), PosesAsAmpere()};
    const char* seed = std::getenv("JAX_OPS_EMULATOR_SEED");
    std::seed_seq sequence{seed ? std::atoi(seed) : 0, blocks};
    random_.seed(sequence);
  }

  void Run() {
    for (int block : Shuffled(place.blocks)) {
      place.block = block;
      RunBlock();
    }
  }

  Thread& current() { return threads_[place.thread]; }

  void Pause(Thread::State state) {
    current().state = state;
    current().fiber.SwitchTo(scheduler_);
  }

  const std::function<void()>& kernel;
  const int shared_bytes;
  Place place;
  const char* fault = nullptr;
  const bool counts_banks = std::getenv("JAX_OPS_EMULATOR_BANKS");
  WarpAccesses accesses;

 private:
  static void Enter();

  std::vector<int> Shuffled(int count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  [[noreturn]] void Stop(const char* cause) const {
    throw std::runtime_error(std::string("emulator: ") + cause + " in block " +
                             std::to_string(place.block) + ", thread " +
                             std::to_string(place.thread));
  }

  void RunBlock() {
    static thread_local Scratch<std::byte> stacks;
    std::byte* stack = stacks.Reserve(threads_.size() * kStackBytes);
    std::fill_n(place.shared, shared_bytes, std::byte{kPoison});
    for (Thread& thread : threads_) {
      thread.fiber.Start(stack, kStackBytes, Enter);
      thread.copies.clear();
      thread.groups = 0;
      stack += kStackBytes;
    }
    for (size_t done = 0; done < threads_.size();) {
      for (Thread& thread : threads_) thread.state = Thread::kReady;
      for (int warp : Shuffled(threads_.size() / kLanes)) RunWarp(warp * kLanes);
      done = std::ranges::count(threads_, Thread::kDone, &Thread::state);
      if (done && done < threads_.size()) Stop("a barrier that only some threads reach");
    }
  }

  // Until every lane is at a barrier or done.
  void RunWarp(int first) {
    Thread* lanes = &threads_[first];
    while (true) {
      const uint32_t step = random_() | 1, start = random_();
      for (uint32_t index = 0; index < kLanes; ++index) {
        place.thread = first + (start + index * step) % kLanes;
        scheduler_.SwitchTo(current().fiber);
        if (fault) Stop(fault);
      }
      if (counts_banks) accesses.CountAndClear();
      const auto meeting = [](const Thread& lane) { return lane.state == Thread::kAtRendezvous; };
      if (std::none_of(lanes, lanes + kLanes, meeting)) return;
      void* data[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!meeting(lanes[lane]) || lanes[lane].operation != lanes[0].operation) {
          Stop("a warp operation that only some lanes reach");
        }
        data[lane] = lanes[lane].data;
      }
      lanes[0].operation(data);
    }
  }

  std::vector<Thread> threads_;
  Scratch<std::byte> shared_;
  std::mt19937 random_;
  Fiber scheduler_;
};

thread_local Machine* machine = nullptr;

void Machine::Enter() {
  machine->kernel();
  if (!machine->current().copies.empty()) Fault("a copy that was never waited for");
  machine->Pause(Thread::kDone);
}

}  // namespace

const Place& Here() { return machine->place; }

bool PosesAsAmpere() {
  const char* architecture = std::getenv("JAX_OPS_EMULATOR_SM");
  return !architecture || std::atoi(architecture) >= 80;
}

int Multiprocessors() {
  const char* count = std::getenv("JAX_OPS_EMULATOR_MULTIPROCESSORS");
  return count ? std::max(std::atoi(count), 1) : 2;
}

void RunGrid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (blocks < 1 || threads < 1 || threads > kMostThreads || threads % kLanes || shared_bytes < 0 ||
      shared_bytes > (PosesAsAmpere() ? kMostSharedBytes : kMostTuringBytes)) {
    throw std::runtime_error("emulator: a launch beyond the device's limits");
  }
  Machine own(blocks, threads, shared_bytes, kernel);
  machine = &own;
  own.Run();
}

void Fault(const char* cause) {
  machine->fault = cause;
  machine->Pause(Thread::kDone);
  std::abort();  // The scheduler never comes back.
}

void CheckAligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) Fault("a misaligned access");
}

__attribute__((noinline)) void AccessShared(const void* address, size_t bytes) {
  CheckAligned(address, bytes);
  const uintptr_t offset = uintptr_t(address) - uintptr_t(machine->place.shared);
  if (offset > size_t(machine->shared_bytes) || offset + bytes > size_t(machine->shared_bytes)) {
    Fault("an access outside shared memory");
  }
  if (machine->counts_banks) {
    machine->accesses.Add(__builtin_return_address(0), Here().thread % kLanes, offset, bytes);
  }
}

void Barrier() { machine->Pause(Thread::kAtBarrier); }

void Rendezvous(WarpOperation operation, void* data) {
  machine->current().operation = operation;
  machine->current().data = data;
  machine->Pause(Thread::kAtRendezvous);
}

void StartCopy(void* to, const void* from) {
  std::memset(to, kPoison, kCopyBytes);
  machine->current().copies.push_back({to, from, machine->current().groups});
}

void CommitCopies() { ++machine->current().groups; }

void WaitForCopies(int pending_groups) {
  Thread& thread = machine->current();
  std::erase_if(thread.copies, [&](const Copy& copy) {
    if (copy.group >= thread.groups - pending_groups) return false;
    copy.from ? std::memcpy(copy.to, copy.from, kCopyBytes) : std::memset(copy.to, 0, kCopyBytes);
    return true;
  });
}

}  // namespace jax_ops::emulator
