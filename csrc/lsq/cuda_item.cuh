// One packet of x on its way through LSQ.
#pragma once

#include "common/cuda/packets.cuh"
#include "lsq/quantiser.h"

namespace jax_ops::lsq {

using Member = Offsets<kBuffers>;

template <typename A>
struct Sums {
  A scale = 0, zero_point = 0;
};

template <typename A>
struct Parameters {
  A scale, reciprocal, zero_point;
};

template <typename A>
JAX_OPS_DEVICE Parameters<A> ParametersOf(const Problem& p, const Member& member, int64_t channel) {
  const auto read = [&](const void* data, Buffer buffer) {
    return static_cast<const A*>(data)[member[buffer] + channel * p.channel_stride[buffer]];
  };
  const A scale = read(p.scale, kScale);
  return {scale, 1 / scale, read(p.zero_point, kZeroPoint)};
}

// x / scale, with the bits that division gives. Correcting a product by a correctly rounded
// reciprocal once is enough (Brisebarre, Muller and Raina, 2004), if nothing on the way overflows
// or underflows. A packet with any other value divides.
template <typename A, int kCount, int kDistinct>
JAX_OPS_DEVICE Packet<A, kCount> Quotients(const Packet<A, kCount>& x,
                                           const Parameters<A> (&parameters)[kDistinct]) {
  Packet<A, kCount> quotients;
  if constexpr (std::is_same_v<A, float>) {
    bool is_moderate = true;
    JAX_OPS_UNROLL
    for (const auto& own : parameters)
      is_moderate &= (0x1p-40f <= own.scale) & (own.scale <= 0x1p40f);
    JAX_OPS_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const Parameters<A>& own = parameters[index % kDistinct];
      const A value = x.at[index], size = fabsf(value);
      is_moderate &= ((size >= 0x1p-80f) | (size == 0)) & (size <= 0x1p80f);
      const A estimate = value * own.reciprocal;
      // With the signs this way round, a zero keeps its own.
      const A excess = Fma(estimate, own.scale, -value);
      quotients.at[index] = Fma(-excess, own.reciprocal, estimate);
    }
    if (is_moderate) return quotients;
  }
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) {
    quotients.at[index] = x.at[index] / parameters[index % kDistinct].scale;
  }
  return quotients;
}

// The usual path: all packets are whole and aligned, and a member's indices fit 32 bits.
template <Convention kConvention>
struct Aligned {
  static constexpr bool kIsAligned = true;
  using Index = uint32_t;
  using Part = Whole;
  static JAX_OPS_DEVICE Convention ConventionOf(const Problem&) { return kConvention; }
};

// Any other problem. One kernel serves all the conventions, which keeps the build short.
struct General {
  static constexpr bool kIsAligned = false;
  using Index = int64_t;
  using Part = Window;
  static JAX_OPS_DEVICE Convention ConventionOf(const Problem& p) { return p.convention; }
};

// A member's buffers.
template <typename T>
struct Arrays {
  const T *x, *dy;
  T* out;

  JAX_OPS_DEVICE Arrays(const Problem& p, const Member& member)
      : x(static_cast<const T*>(p.x) + member[kX]),
        dy(static_cast<const T*>(p.dy) + member[kDy]),
        out(static_cast<T*>(p.out) + member[kOut]) {}
};

template <typename T, typename Path, bool kBackward>
class Item {
 public:
  using A = Wide<T>;
  using Index = typename Path::Index;
  using Values = Packet<A, kPacket<T>>;

  // How many a thread loads before it computes.
  static constexpr int kInFlight = Path::kIsAligned && !kBackward ? 4 : 2;

  JAX_OPS_DEVICE void Load(const Arrays<T>& arrays, Index element, typename Path::Part part) {
    element_ = element;
    part_ = part;
    x_ = LoadPacket(arrays.x + element, part);
    if constexpr (kBackward) dy_ = LoadPacket(arrays.dy + element, part);
  }

  // The elements share their parameters and sums if kDistinct is 1, and else each has its own.
  template <int kDistinct>
  JAX_OPS_DEVICE void Finish(const Problem& p, const Arrays<T>& arrays,
                             const Parameters<A> (&parameters)[kDistinct],
                             Sums<A> (&sums)[kDistinct]) const {
    if (Path::kIsAligned && !part_.Has(0)) return;
    const Convention convention = Path::ConventionOf(p);
    Values values = WidenAll(x_);
    if (convention == Convention::kTorch) {
      JAX_OPS_UNROLL
      for (int index = 0; index < kPacket<T>; ++index) {
        values.at[index] *= parameters[index % kDistinct].reciprocal;
      }
      Quantise<Convention::kTorch>(p, values, parameters, sums);
    } else {
      values = Quotients(values, parameters);
      convention == Convention::kLsq
          ? Quantise<Convention::kLsq>(p, values, parameters, sums)
          : Quantise<Convention::kMegEngine>(p, values, parameters, sums);
    }
    StorePacket(arrays.out + element_, NarrowAll<T>(values), part_);
  }

 private:
  // Replaces the ratios with the results.
  template <Convention kConvention, int kDistinct>
  JAX_OPS_DEVICE void Quantise(const Problem& p, Values& values,
                               const Parameters<A> (&parameters)[kDistinct],
                               Sums<A> (&sums)[kDistinct]) const {
    const Quantiser<kConvention, A> quantiser{A(p.low), A(p.high), p.codes};
    JAX_OPS_UNROLL
    for (int index = 0; index < kPacket<T>; ++index) {
      const int own = index % kDistinct;
      const Terms<A> terms =
          quantiser.FromRatio(values.at[index], parameters[own].scale, parameters[own].zero_point,
                              kBackward ? Widen(dy_.at[index]) : 0);
      values.at[index] = kBackward ? terms.dx : terms.y;
      if (kBackward && part_.Has(index)) {
        sums[own].scale += terms.scale_term;
        sums[own].zero_point += terms.zero_point_term;
      }
    }
  }

  Index element_;
  typename Path::Part part_;
  Packet<T> x_, dy_;
};

}  // namespace jax_ops::lsq
