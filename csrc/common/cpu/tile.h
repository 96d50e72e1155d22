// The register tile of a matrix product.
#pragma once

#include <algorithm>

#include "common/cpu/memory.h"

namespace jax_ops {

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

// Calls put(r, vectors) with the sum over steps of left(r, step) * right(step), for kRows rows of
// kVectors vectors, one row after another.
template <int kRows, int kVectors, typename A>
JAX_OPS_INLINE void MultiplyTile(int64_t steps, auto left, auto right, auto put) {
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
  Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA { put(r, sums[r]); });
}

// The height of the next tile. A very short one would wait on latency, so the last two share.
JAX_OPS_INLINE int NextTileRows(int64_t remaining) {
  if (remaining >= 2 * kTileRows) return kTileRows;
  return remaining > kTileRows ? (remaining + 1) / 2 : remaining;
}

}  // namespace jax_ops
