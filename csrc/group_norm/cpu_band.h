// Several vectors, computed in lockstep. A sigmoid is one long chain of dependent
// instructions, and the processor does not look far enough ahead to overlap such chains itself.
#pragma once

#include <array>
#include <limits>
#include <numbers>

#include "common/cpu/simd.h"

namespace jax_ops::group_norm {

template <typename A, int kCount>
struct Band {
  using V = Vec<A>;

  V vectors[kCount] = {};

  // Vector r is make(r).
  static JAX_OPS_INLINE Band Of(auto make) {
    Band band;
    Unroll<kCount>([&](auto r) JAX_OPS_INLINE_LAMBDA { band.vectors[r] = make(r); });
    return band;
  }

  Band() = default;
  JAX_OPS_INLINE Band(V v) : Band(Of([v](int) JAX_OPS_INLINE_LAMBDA { return v; })) {}
  JAX_OPS_INLINE Band(A value) : Band(Splat(value)) {}

#define JAX_OPS_EACH(expression) Of([&](int r) JAX_OPS_INLINE_LAMBDA { return expression; })
  friend JAX_OPS_INLINE Band operator+(Band a, Band b) {
    return JAX_OPS_EACH(a.vectors[r] + b.vectors[r]);
  }
  friend JAX_OPS_INLINE Band operator-(Band a, Band b) {
    return JAX_OPS_EACH(a.vectors[r] - b.vectors[r]);
  }
  friend JAX_OPS_INLINE Band operator*(Band a, Band b) {
    return JAX_OPS_EACH(a.vectors[r] * b.vectors[r]);
  }
  friend JAX_OPS_INLINE Band Quotient(Band a, Band b) {
    return JAX_OPS_EACH(a.vectors[r] / b.vectors[r]);
  }
  friend JAX_OPS_INLINE Band Fma(Band a, Band b, Band c) {
    return JAX_OPS_EACH(jax_ops::Fma(a.vectors[r], b.vectors[r], c.vectors[r]));
  }

  // 1 + e^-z, as 1 + 2^n 2^f with n an integer and 2^f a polynomial. It may lose a NaN, which
  // its callers get back from z.
  friend JAX_OPS_INLINE Band OnePlusExpOfMinus(Band z) {
    // Adding this rounds to an integer, and leaves the exponent field of 2^n in the low bits.
    constexpr A kRounder = 1.5 / Limits::epsilon() + (Limits::max_exponent - 1);
    const Band power = JAX_OPS_EACH(Clamp(z.vectors[r] * -std::numbers::log2e_v<A>));
    const Band rounded = power + kRounder, fraction = power - (rounded - kRounder);
    Band polynomial = kTerms.back();
    Unroll<kTerms.size() - 1>([&](auto step) JAX_OPS_INLINE_LAMBDA {
      polynomial = Fma(polynomial, fraction, kTerms[kTerms.size() - 2 - step]);
    });
    return Fma(polynomial, JAX_OPS_EACH(V(Bits(rounded.vectors[r]) << (Limits::digits - 1))), A(1));
  }
#undef JAX_OPS_EACH

  using Limits = std::numeric_limits<A>;
  using Bits = Vec<std::make_unsigned_t<IntLike<A>>>;

  // To the powers of two that give the least normal number and infinity. Comparing the bits as
  // integers, signed and then unsigned, leaves the floating-point ports free.
  static JAX_OPS_INLINE V Clamp(V power) {
    using Signed = Vec<IntLike<A>>;
    const auto highest = Signed(Splat(A(Limits::max_exponent)));
    const auto lowest = Bits(Splat(A(Limits::min_exponent)));
    const auto capped = Bits(Signed(power) < highest ? Signed(power) : highest);
    return V(capped < lowest ? capped : lowest);
  }

  // Of 2^f on [-1/2, 1/2]. For float, a Chebyshev fit within 2e-7; for double, Taylor's.
  static constexpr auto kTerms = [] {
    if constexpr (sizeof(A) == 4) {
      return std::array{1.0f,          0.693147181f,   0.24022349f,
                        0.0555038101f, 0.00966636852f, 0.00133813025f};
    } else {
      std::array<A, 14> terms = {1};
      for (int k = 1; k < 14; ++k) terms[k] = terms[k - 1] * std::numbers::ln2 / k;
      return terms;
    }
  }();
};

}  // namespace jax_ops::group_norm
