// Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), on vectors of channels.
//
// A 6x6 patch of the input and the kernel each become their values at 36 points. Multiplied point
// by point, these give a 4x4 tile of the result with a quarter of the multiplications.
//
// Along each axis the points are 0, a, -a, b, -b and infinity. With a = 3/4 and b = 3/2, the error
// is a quarter of that with the usual 1 and 2, and pairs of opposite points still share their work.
#pragma once

#include <array>

#include "common/cpu/simd.h"

namespace jax_ops::winograd {

constexpr int kTaps = 3, kTile = 4, kPatch = kTile + kTaps - 1, kPoints = kPatch * kPatch;

using V = Vec<float>;
template <size_t kCount>
using Line = std::array<V, kCount>;

constexpr float kA = 0.75, kB = 1.5, kA2 = kA * kA, kB2 = kB * kB;
// For each point, 1 over the product of its distances from the other finite ones.
constexpr float kWeight0 = 1 / (kA2 * kB2), kWeightA = 1 / (2 * kA2 * (kA2 - kB2)),
                kWeightB = 1 / (2 * kB2 * (kB2 - kA2));

JAX_OPS_INLINE V AddScaled(V sum, float factor, V v) { return Fma(Splat(factor), v, sum); }

struct PatchToPoints {
  static constexpr int kFrom = kPatch, kTo = kPatch;
  static JAX_OPS_INLINE Line<kTo> Of(const Line<kFrom>& d) {
    const V even_a = AddScaled(d[4], -kB2, d[2]), odd_a = AddScaled(d[3], -kB2, d[1]);
    const V even_b = AddScaled(d[4], -kA2, d[2]), odd_b = AddScaled(d[3], -kA2, d[1]);
    return {AddScaled(AddScaled(d[4], -(kA2 + kB2), d[2]), kA2 * kB2, d[0]),
            AddScaled(even_a, kA, odd_a),
            AddScaled(even_a, -kA, odd_a),
            AddScaled(even_b, kB, odd_b),
            AddScaled(even_b, -kB, odd_b),
            AddScaled(AddScaled(d[5], -(kA2 + kB2), d[3]), kA2 * kB2, d[1])};
  }
};

struct TapsToPoints {
  static constexpr int kFrom = kTaps, kTo = kPatch;
  static JAX_OPS_INLINE Line<kTo> Of(const Line<kFrom>& g) {
    const V even_a = kWeightA * AddScaled(g[0], kA2, g[2]);
    const V even_b = kWeightB * AddScaled(g[0], kB2, g[2]);
    return {kWeight0 * g[0],
            AddScaled(even_a, kWeightA * kA, g[1]),
            AddScaled(even_a, -kWeightA * kA, g[1]),
            AddScaled(even_b, kWeightB * kB, g[1]),
            AddScaled(even_b, -kWeightB * kB, g[1]),
            g[2]};
  }
};

struct PointsToTile {
  static constexpr int kFrom = kPatch, kTo = kTile;
  static JAX_OPS_INLINE Line<kTo> Of(const Line<kFrom>& m) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, AddScaled(kA * odd_a, kB, odd_b),
            AddScaled(kA2 * even_a, kB2, even_b),
            AddScaled(AddScaled(m[5], kA2 * kA, odd_a), kB2 * kB, odd_b)};
  }
};

// The kernel's gradient needs the transposes of the last two.

struct TileToPoints {
  static constexpr int kFrom = kTile, kTo = kPatch;
  static JAX_OPS_INLINE Line<kTo> Of(const Line<kFrom>& y) {
    const V even_a = AddScaled(y[0], kA2, y[2]), odd_a = AddScaled(y[1], kA2, y[3]);
    const V even_b = AddScaled(y[0], kB2, y[2]), odd_b = AddScaled(y[1], kB2, y[3]);
    return {y[0],
            AddScaled(even_a, kA, odd_a),
            AddScaled(even_a, -kA, odd_a),
            AddScaled(even_b, kB, odd_b),
            AddScaled(even_b, -kB, odd_b),
            y[3]};
  }
};

struct PointsToTaps {
  static constexpr int kFrom = kPatch, kTo = kTaps;
  static JAX_OPS_INLINE Line<kTo> Of(const Line<kFrom>& u) {
    const V even_a = kWeightA * (u[1] + u[2]), even_b = kWeightB * (u[3] + u[4]);
    return {AddScaled(even_a + even_b, kWeight0, u[0]),
            AddScaled(kWeightA * kA * (u[1] - u[2]), kWeightB * kB, u[3] - u[4]),
            AddScaled(AddScaled(u[5], kA2, even_a), kB2, even_b)};
  }
};

// Applies one of the above down and then across. It calls read(row, column), and then
// write(row, column, value).
template <typename Step>
JAX_OPS_INLINE void Transform(auto read, auto write) {
  Line<Step::kFrom> rows[Step::kTo];
  Unroll<Step::kFrom>([&](auto column) JAX_OPS_INLINE_LAMBDA {
    Line<Step::kFrom> line;
    Unroll<Step::kFrom>([&](auto row) JAX_OPS_INLINE_LAMBDA { line[row] = read(row, column); });
    const auto result = Step::Of(line);
    Unroll<Step::kTo>([&](auto row) JAX_OPS_INLINE_LAMBDA { rows[row][column] = result[row]; });
  });
  Unroll<Step::kTo>([&](auto row) JAX_OPS_INLINE_LAMBDA {
    const auto result = Step::Of(rows[row]);
    Unroll<Step::kTo>([&](auto column)
                          JAX_OPS_INLINE_LAMBDA { write(row, column, result[column]); });
  });
}

}  // namespace jax_ops::winograd
