#include "common/cpu/blocks.h"

#include <sys/mman.h>

#include <cstdint>
#include <mutex>
#include <new>
#include <vector>

namespace jax_ops {
namespace {

#ifdef __SANITIZE_ADDRESS__  // It sees overruns only in the heap.
constexpr size_t kLeastMapped = SIZE_MAX;
#else
constexpr size_t kLeastMapped = 64 << 10;
#endif
constexpr size_t kMostIdleBytes = 64 << 20;
constexpr std::align_val_t kAlignment{64};

class IdleBlocks {
 public:
  // It is never destroyed, since XLA's threads may outlive the static objects.
  static IdleBlocks& Shared() {
    static IdleBlocks& shared = *new IdleBlocks;
    return shared;
  }

  // The smallest that fits, but not one that a larger request will soon miss. It may be empty.
  Block Take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto best = blocks_.end();
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
      const bool suits = bytes <= block->bytes && block->bytes / 4 <= bytes;
      if (suits && (best == blocks_.end() || block->bytes <= best->bytes)) best = block;
    }
    if (best == blocks_.end()) return {};
    const Block found = *best;
    blocks_.erase(best);
    bytes_ -= found.bytes;
    return found;
  }

  void Add(Block block) {
    const std::lock_guard lock(mutex_);
    blocks_.push_back(block);
    bytes_ += block.bytes;
  }

  // Unmaps those that have been idle for longest.
  void ShrinkTo(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto kept = blocks_.begin();
    for (; bytes_ > bytes; ++kept) {
      munmap(kept->data, kept->bytes);
      bytes_ -= kept->bytes;
    }
    blocks_.erase(blocks_.begin(), kept);
  }

 private:
  // With room for as many as can be idle, so that a destructor which returns one need not allocate.
  IdleBlocks() { blocks_.reserve(2 * kMostIdleBytes / kLeastMapped); }

  std::mutex mutex_;
  std::vector<Block> blocks_;
  size_t bytes_ = 0;
};

}  // namespace

Block TakeBlock(size_t bytes) {
  if (bytes < kLeastMapped) return {::operator new(bytes, kAlignment), bytes};
  if (const Block idle = IdleBlocks::Shared().Take(bytes); idle.data) return idle;
  // Requests often differ by a little, and pages that are never touched cost nothing.
  bytes += bytes / 16;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, bytes};
}

void ReturnBlock(Block block) {
  if (block.bytes < kLeastMapped) return ::operator delete(block.data, kAlignment);
  if (block.bytes > kMostIdleBytes) {
    munmap(block.data, block.bytes);
    return;
  }
  IdleBlocks::Shared().Add(block);
  IdleBlocks::Shared().ShrinkTo(kMostIdleBytes);
}

void ReleaseIdleBlocks() { IdleBlocks::Shared().ShrinkTo(0); }

}  // namespace jax_ops
