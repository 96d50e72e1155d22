// The register tile behind all three CPU kernels.
#pragma once

#include <algorithm>

#include "common/cpu/memory.h"

namespace jax_ops::sparse_conv {

// Accumulators take three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

// The right-hand matrix is packed in panels of this many columns. The last may be narrower, and
// is padded to whole vectors.
template <typename A>
constexpr int kPanel = kTileVectors * kLanes<A>;

template <typename A>
JAX_OPS_INLINE int PanelWidth(int64_t column, int64_t padded_columns) {
  return std::min<int64_t>(kPanel<A>, padded_columns - column);
}

// out(r) += the sum over steps of left(r, step) * right(step), for kRows rows of kVectors vectors.
// Rows are added one after another, so two of them may be the same.
template <int kRows, int kVectors, typename A>
JAX_OPS_INLINE void AddTile(int64_t steps, auto left, auto right, auto out) {
  Vec<A> sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t step = 0; step < steps; ++step) {
    Vec<A> panel[kVectors];
    const A* from = right(step);
    Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA { panel[v] = Load(from + v * kLanes<A>); });
    Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
      const Vec<A> factor = Splat(left(r, step));
      Unroll<kVectors>(
          [&](auto v) JAX_OPS_INLINE_LAMBDA { sums[r][v] = Fma(factor, panel[v], sums[r][v]); });
    });
  }
  Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
    A* row = out(r);
    Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
      Store(row + v * kLanes<A>, Load(row + v * kLanes<A>) + sums[r][v]);
    });
  });
}

// The height of the next tile. A very short one would wait on latency, so the last two share.
JAX_OPS_INLINE int NextTileRows(int64_t remaining) {
  if (remaining >= 2 * kTileRows) return kTileRows;
  return remaining > kTileRows ? (remaining + 1) / 2 : remaining;
}

// Nanoseconds for one table entry, if about half are present.
inline double EntryCost(int64_t x_channels, int64_t y_channels) {
  return 1 + 0.01 * (x_channels + 4) * (y_channels + 4);
}

}  // namespace jax_ops::sparse_conv
