#include "common/cuda/loading.h"

#include <map>
#include <mutex>

namespace jax_ops {
namespace {

// Each card has its own lock, so that one which is still busy holds up no other.
struct Card {
  std::mutex mutex;
  bool is_loaded = false;
};

Card& CardNumbered(int ordinal) {
  static std::mutex mutex;
  // Never freed: XLA may start a program while the process exits.
  static auto& cards = *new std::map<int, Card>;
  const std::lock_guard lock(mutex);
  return cards[ordinal];
}

}  // namespace

std::vector<Launchable>& Launchables() {
  static auto& kernels = *new std::vector<Launchable>;
  return kernels;
}

void LoadKernels() {
  Card& card = CardNumbered(CurrentCard());
  const std::lock_guard lock(card.mutex);
  if (card.is_loaded) return;
  for (const Launchable& kernel : Launchables()) LoadKernel(kernel.entry);
  card.is_loaded = true;
}

}  // namespace jax_ops
