// Transformed values in working memory, and their matrix products.
#pragma once

#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "winograd/transforms.h"

namespace jax_ops::winograd {

// Channels are taken so many at a time, so that every matrix has rows of this length.
constexpr int kSlice = 64;
constexpr int kLineFloats = 16;  // In a cache line.

inline int SliceWidth(int64_t slice, int64_t channels) {
  return std::min<int64_t>(kSlice, channels - slice * kSlice);
}

// For each slice of channels and each point, a matrix with a row for each tile or input channel.
class Planes {
 public:
  // The contents do not survive.
  void Reserve(int64_t slices, int64_t rows, int points = kPoints) {
    // One more cache line keeps a tile's 36 values out of each other's sets.
    pitch_ = rows * kSlice + kLineFloats;
    memory_.Reserve(slices * points * pitch_);
  }

  int64_t pitch() const { return pitch_; }
  float* At(int64_t slice, int point, int64_t row = 0) const {
    return &memory_[(slice * kPoints + point) * pitch_ + row * kSlice];
  }

 private:
  Scratch<float> memory_;
  int64_t pitch_ = 0;
};

// The `read` of Transform, for one vector in each of the 36 planes.
struct AcrossPlanes {
  const float* first;
  int64_t pitch;

  JAX_OPS_INLINE V operator()(int row, int column) const {
    return Load(first + (row * kPatch + column) * pitch);
  }
};

// A product of (rows, steps) by (steps, columns). The columns are rounded up to whole vectors.
struct Sizes {
  int rows, steps, columns;
};

// out = left * right, or out += left * right.
void Multiply(const float* left, const float* right, float* out, Sizes sizes, bool add);
// out = transpose(left) * right. The next call's operands lie `pitch` further on.
void MultiplyTransposed(const float* left, const float* right, float* out, Sizes sizes,
                        int64_t pitch);

}  // namespace jax_ops::winograd
