// Walks the batch axes of N buffers in step.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/call.h"

namespace jax_ops {

template <int N>
struct Offsets {
  int64_t of[N] = {};
  JAX_OPS_SHARED int64_t operator[](int buffer) const { return of[buffer]; }
};

// A plain value, so that it can be a CUDA kernel's parameter.
template <int N>
class Batch {
 public:
  struct Axis {
    int64_t extent = 1;
    Offsets<N> stride;
  };

  Batch() = default;

  // Drops unit axes, and merges neighbours that every buffer crosses in one stride.
  Batch(const Shape& extents, const std::array<const Shape*, N>& strides) {
    for (size_t index = 0; index < extents.size(); ++index) {
      if (extents[index] == 1) continue;
      Axis axis{extents[index], {}};
      bool merges = rank_ > 0;
      for (int buffer = 0; buffer < N; ++buffer) {
        axis.stride.of[buffer] = (*strides[buffer])[index];
        merges = merges && axes_[rank_ - 1].stride[buffer] == axis.stride[buffer] * axis.extent;
      }
      if (merges) axis.extent *= axes_[--rank_].extent;
      Require(rank_ < kMaxRank, "there are more than 12 batch axes that cannot be merged");
      axes_[rank_++] = axis;
    }
  }

  JAX_OPS_SHARED int64_t size() const {
    int64_t members = 1;
    for (int index = 0; index < rank_; ++index) members *= axes_[index].extent;
    return members;
  }

  // Where a member starts in each buffer, in elements.
  JAX_OPS_SHARED Offsets<N> operator[](int64_t member) const {
    Offsets<N> offsets;
    for (int index = rank_ - 1; index >= 0; --index) {
      const Axis& axis = axes_[index];
      const int64_t outer = index ? member / axis.extent : 0;
      const int64_t position = member - outer * axis.extent;
      for (int buffer = 0; buffer < N; ++buffer) {
        offsets.of[buffer] += position * axis.stride[buffer];
      }
      member = outer;
    }
    return offsets;
  }

  // Takes the innermost axis out of the batch if its strides suit the kernel's own loop.
  // Otherwise returns a unit axis.
  template <typename Predicate>
  Axis PopIf(Predicate&& suits) {
    return rank_ > 0 && suits(axes_[rank_ - 1].stride) ? axes_[--rank_] : Axis{};
  }

  // Makes the axes along which a buffer is shared the innermost ones. Returns how many members,
  // now adjacent, share each of its elements.
  int64_t GroupBySharing(int buffer) {
    const auto follows = [buffer](const Axis& axis) { return axis.stride[buffer] != 0; };
    int64_t sharing = 1;
    Axis* const end = axes_ + rank_;
    for (Axis* axis = std::stable_partition(axes_, end, follows); axis != end; ++axis) {
      sharing *= axis->extent;
    }
    return sharing;
  }

 private:
  static constexpr int kMaxRank = 12;
  int rank_ = 0;
  Axis axes_[kMaxRank];
};

template <typename... Tensors>
Batch<sizeof...(Tensors)> BatchOf(const Call& call, const Tensors&... tensors) {
  return {call.batch(), {&tensors.strides...}};
}

}  // namespace jax_ops
