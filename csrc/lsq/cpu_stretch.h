// One vector of x on its way through LSQ.
#pragma once

#include "common/cpu/memory.h"
#include "common/cpu/streaming.h"
#include "lsq/quantiser.h"

namespace jax_ops::lsq {

constexpr double kElementCost = 0.4;  // Nanoseconds.

// A contiguous stretch of x, and of what goes with it.
template <typename T, Convention kConvention, bool kBackward>
struct Stretch {
  using A = Wide<T>;
  using V = Vec<A>;

  Quantiser<kConvention, V> quantiser;
  const T *x, *dy;
  Output<T> out;

  Stretch(const Problem& p, const Offsets<kBuffers>& member, int64_t element, bool stream)
      : quantiser{Splat(A(p.low)), Splat(A(p.high)), p.codes},
        x(static_cast<const T*>(p.x) + member[kX] + element),
        dy(static_cast<const T*>(p.dy) + member[kDy] + element),
        out(static_cast<T*>(p.out) + member[kOut] + element, stream) {}

  // Writes the result, and returns the terms.
  JAX_OPS_INLINE Terms<V> Write(int64_t at, auto lanes, V scale, V zero_point) const {
    const V cotangent = kBackward ? LoadInOrder(dy + at, lanes) : V{};
    const Terms<V> terms = quantiser(LoadInOrder(x + at, lanes), scale, zero_point, cotangent);
    out.Put(at, kBackward ? terms.dx : terms.y, lanes);
    return terms;
  }

  JAX_OPS_INLINE void Step(int64_t at, auto lanes, V scale, V zero_point, V& scale_sum,
                           V& zero_point_sum) const {
    const Terms<V> terms = Write(at, lanes, scale, zero_point);
    scale_sum += KeepLanes(terms.scale_term, lanes);  // Spare lanes hold 0 / 0 if scale is 0.
    zero_point_sum += terms.zero_point_term;
  }
};

}  // namespace jax_ops::lsq
