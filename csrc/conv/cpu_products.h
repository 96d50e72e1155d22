// The direct convolution's matrix products, a tile's rows at a time.
#pragma once

#include "common/cpu/tile.h"

namespace jax_ops::conv {

// A task has at most so many columns, and takes at most so many steps at a time. The right-hand
// matrix and the sums then stay in L2, and a tile's rows in L1.
constexpr int kColumns = 128, kSteps = 256;

// The right-hand matrix. Each panel has its `steps` rows together, padded with zeros.
struct Panels {
  float* data;
  int steps, columns;

  int padded() const { return RoundUp(columns, kLanes<float>); }
  int Width(int column) const { return PanelWidth<float>(column, padded()); }
  float* At(int column, int step) const { return data + column * steps + step * Width(column); }

  template <typename T>
  JAX_OPS_INLINE void SetRow(int step, const T* row) const {
    for (int column = 0; column < columns; column += kPanel<float>) {
      WidenPadded(row + column, At(column, step), std::min(columns - column, kPanel<float>));
    }
  }
};

// sums = left * right, or sums += left * right. The rows of `sums` lie right.padded() apart.
void MultiplyRows(const float* const (&left)[kTileRows], int rows, Panels right, float* sums,
                  bool add);

// The same by columns of `left`, whose own rows lie kPatchPitch apart. An odd number of cache lines
// spreads them over the sets.
constexpr int kPatchPitch = kSteps + 16;
void MultiplyColumns(const float* left, int rows, Panels right, float* sums, bool add);

}  // namespace jax_ops::conv
