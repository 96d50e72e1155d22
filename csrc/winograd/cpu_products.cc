// The matrix products, which take most of the time.
#include "common/cpu/tile.h"
#include "winograd/cpu_planes.h"

namespace jax_ops::winograd {
namespace {

// What a tile asks the caches for, a little at each step, since the planes outgrow L2.
struct Ahead {
  const float* operand;
  const float* sums;
};

template <int kRows, int kVectors, bool kTransposed>
JAX_OPS_INLINE void ProductTile(const float* left, const float* right, float* out, int steps,
                                bool add, Ahead ahead) {
  MultiplyTile<kRows, kVectors, float>(
      steps,
      [=](int row, int64_t step) JAX_OPS_INLINE_LAMBDA {
        return kTransposed ? left[step * kSlice + row] : left[row * kSlice + step];
      },
      [=](int64_t step) JAX_OPS_INLINE_LAMBDA {
        if constexpr (kTransposed) {
          PrefetchToL2(ahead.operand, step * kSlice * sizeof(float));
        } else {
          Prefetch(ahead.operand, step * kTileRows * sizeof(float));
          Prefetch(ahead.sums, step * kTileRows * sizeof(float));
        }
        return right + step * kSlice;
      },
      [=](int row, const auto& sums) JAX_OPS_INLINE_LAMBDA {
        Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          float* to = out + row * kSlice + v * kLanes<float>;
          Store(to, add ? Load(to) + sums[v] : sums[v]);
        });
      });
}

template <bool kTransposed>
void Product(const float* left, const float* right, float* out, Sizes sizes, bool add,
             int64_t pitch) {
  for (int row = 0, rows, turn = 0; row < sizes.rows; row += rows, ++turn) {
    rows = NextTileRows(sizes.rows - row);
    const float* own = left + (kTransposed ? row : row * kSlice);
    // The next tile's rows or, if transposed, one column of cache lines of the next operands.
    Ahead ahead = {own + rows * kSlice, out + (row + rows) * kSlice};
    if constexpr (kTransposed) {
      constexpr int kLines = kSlice / kLineFloats;
      ahead.operand = (turn / kLines % 2 ? right : left) + pitch + turn % kLines * kLineFloats;
    }
    for (int column = 0; column < sizes.columns; column += kPanel<float>) {
      const int vectors = CeilDiv(PanelWidth<float>(column, sizes.columns), kLanes<float>);
      WithConstant<kTileRows>(rows, [&](auto height) JAX_OPS_INLINE_LAMBDA {
        WithConstant<kTileVectors>(vectors, [&](auto width) JAX_OPS_INLINE_LAMBDA {
          ProductTile<height(), width(), kTransposed>(
              own, right + column, out + row * kSlice + column, sizes.steps, add, ahead);
        });
      });
    }
  }
}

}  // namespace

void Multiply(const float* left, const float* right, float* out, Sizes sizes, bool add) {
  Product<false>(left, right, out, sizes, add, 0);
}

void MultiplyTransposed(const float* left, const float* right, float* out, Sizes sizes,
                        int64_t pitch) {
  Product<true>(left, right, out, sizes, false, pitch);
}

}  // namespace jax_ops::winograd
