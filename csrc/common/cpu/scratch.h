// Uninitialised, cache-line aligned working memory.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "common/cpu/blocks.h"
#include "common/cpu/workers.h"

namespace jax_ops {

template <typename T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t size) { Reserve(size); }

  Scratch(Scratch&& other) noexcept : block_(std::exchange(other.block_, {})) {}
  ~Scratch() { ReturnBlock(block_); }

  // Makes room for `size` elements. The contents do not survive growth.
  T* Reserve(int64_t size) {
    if (size * sizeof(T) > block_.bytes) {
      ReturnBlock(std::exchange(block_, {}));
      block_ = TakeBlock(size * sizeof(T));
    }
    return data();
  }

  T* data() const { return static_cast<T*>(block_.data); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Block block_;
};

// One Scratch for each worker, allocated when that worker first needs it.
template <typename T>
class WorkerScratch {
 public:
  explicit WorkerScratch(const Workers& workers) : areas_(workers.count()) {}
  T* Reserve(int worker, int64_t size) { return areas_[worker].Reserve(size); }

 private:
  std::vector<Scratch<T>> areas_;
};

}  // namespace jax_ops
