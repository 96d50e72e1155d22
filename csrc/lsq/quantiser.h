// The mathematics of LSQ on one value, or on a vector of them.
// The including file supplies RoundEven(V) and, for vectors, CopySign(V, V).
#pragma once

#include <cmath>

#include "lsq/problem.h"

namespace jax_ops::lsq {

template <typename V>
struct Terms {
  V y;
  V dx;
  V scale_term;       // dy * e
  V zero_point_term;  // dy outside the range, and 0 inside
};

template <Convention kConvention, typename V>
struct Quantiser {
  V low, high;
  bool codes;  // Whether y is the code itself.

  // Written so that NaN passes through.
  JAX_OPS_SHARED V Clip(V v) const {
    const V raised = low > v ? low : v;
    return high < raised ? high : raised;
  }

  static JAX_OPS_SHARED V RoundAway(V v) {
    if constexpr (std::is_floating_point_v<V>) {
      return std::round(v);
    } else {
      const V even = RoundEven(v);
      const V half = CopySign(V{} + 0.5f, v);
      return v - even == half ? v + half : even;
    }
  }

  // A caller that ignores some terms does not pay for them.
  JAX_OPS_SHARED Terms<V> operator()(V x, V scale, V zero_point, V dy) const {
    const V ratio = kConvention == Convention::kTorch ? x * (1.0f / scale) : x / scale;
    return FromRatio(ratio, scale, zero_point, dy);
  }

  // For a caller that has its own way to that ratio.
  JAX_OPS_SHARED Terms<V> FromRatio(V ratio, V scale, V zero_point, V dy) const {
    V position;
    if constexpr (kConvention == Convention::kTorch) {
      zero_point = Clip(RoundEven(zero_point));
      position = RoundEven(ratio) + zero_point;
    } else {
      position = ratio + zero_point;
    }
    const V clipped = Clip(position);
    const auto inside = clipped == position;
    V code = clipped;
    if constexpr (kConvention == Convention::kLsq) code = RoundEven(clipped);
    if constexpr (kConvention == Convention::kMegEngine) code = RoundAway(clipped);
    const V steps = code - zero_point;
    const V error = inside ? steps - ratio : kConvention == Convention::kMegEngine ? code : steps;
    return {codes ? code : steps * scale, inside ? dy : V{}, dy * error, inside ? V{} : dy};
  }
};

}  // namespace jax_ops::lsq
