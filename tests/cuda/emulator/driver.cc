// The host twin of csrc/common/cuda/driver.cu: one card, which remembers what it has loaded.
#include <mutex>
#include <set>
#include <stdexcept>

#include "common/cuda/loading.h"
#include "machine.h"

namespace jax_ops {
namespace {

std::mutex mutex;
std::set<const void*> loaded;

}  // namespace

int CurrentCard() { return 0; }

void LoadKernel(const void* entry) {
  const std::lock_guard lock(mutex);
  loaded.insert(entry);
}

bool CardHasAmpereCode() { return emulator::PosesAsAmpere(); }

void emulator::CheckLoaded(const void* entry) {
  const std::lock_guard lock(mutex);
  if (!loaded.contains(entry)) {
    throw std::runtime_error("emulator: a launch of a kernel that was not loaded beforehand");
  }
}

}  // namespace jax_ops
