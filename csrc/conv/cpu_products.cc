#include "conv/cpu_products.h"

namespace jax_ops::conv {
namespace {

JAX_OPS_INLINE void Multiply(auto left, int rows, Panels right, float* sums, bool add) {
  const int64_t pitch = right.padded();
  WithConstant<kTileRows>(rows, [&](auto height) JAX_OPS_INLINE_LAMBDA {
    for (int column = 0; column < right.columns; column += kPanel<float>) {
      const float* panel = right.At(column, 0);
      const int vectors = right.Width(column) / kLanes<float>;
      WithConstant<kTileVectors>(vectors, [&](auto width) JAX_OPS_INLINE_LAMBDA {
        const auto row_of_panel = [&](int64_t step) JAX_OPS_INLINE_LAMBDA {
          return panel + step * width * kLanes<float>;
        };
        const auto put = [&](int row, const auto& values) JAX_OPS_INLINE_LAMBDA {
          Unroll<width()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
            float* to = sums + row * pitch + column + v * kLanes<float>;
            Store(to, add ? Load(to) + values[v] : values[v]);
          });
        };
        MultiplyTile<height(), width(), float>(right.steps, left, row_of_panel, put);
      });
    }
  });
}

}  // namespace

void MultiplyRows(const float* const (&left)[kTileRows], int rows, Panels right, float* sums,
                  bool add) {
  const auto at = [&](int row, int64_t step) JAX_OPS_INLINE_LAMBDA { return left[row][step]; };
  Multiply(at, rows, right, sums, add);
}

void MultiplyColumns(const float* left, int rows, Panels right, float* sums, bool add) {
  const auto at = [=](int row, int64_t step)
                      JAX_OPS_INLINE_LAMBDA { return left[step * kPatchPitch + row]; };
  Multiply(at, rows, right, sums, add);
}

}  // namespace jax_ops::conv
