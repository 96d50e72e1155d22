// The register tile behind all three CPU kernels.
#pragma once

#include "common/cpu/tile.h"

namespace jax_ops::sparse_conv {

// out(r) += the sum over steps of left(r, step) * right(step), for kRows rows of kVectors vectors.
// Rows are added one after another, so two of them may be the same.
template <int kRows, int kVectors, typename A>
JAX_OPS_INLINE void AddTile(int64_t steps, auto left, auto right, auto out) {
  const auto add = [&](auto r, const auto& sums) JAX_OPS_INLINE_LAMBDA {
    A* row = out(r);
    Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
      Store(row + v * kLanes<A>, Load(row + v * kLanes<A>) + sums[v]);
    });
  };
  MultiplyTile<kRows, kVectors, A>(steps, left, right, add);
}

// Nanoseconds for one table entry, if about half are present.
inline double EntryCost(int64_t x_channels, int64_t y_channels) {
  return 1 + 0.01 * (x_channels + 4) * (y_channels + 4);
}

}  // namespace jax_ops::sparse_conv
