// Uninitialised, cache-line aligned working memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "common/cpu/workers.h"

namespace jax_ops {

template <typename T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t size) { Reserve(size); }

  // Makes room for `size` elements. The contents do not survive growth.
  T* Reserve(int64_t size) {
    if (size > capacity_) {
      data_.reset(static_cast<T*>(::operator new(size * sizeof(T), kAlignment)));
      capacity_ = size;
    }
    return data();
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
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
