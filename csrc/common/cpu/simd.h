// Vectors of the width that this translation unit is compiled for, and arithmetic on them.
// Kernels use the compiler's operators on these; intrinsics stay in this folder.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "common/dtypes.h"

#if defined(__x86_64__)
// GCC 12 warns of its own headers' deliberately undefined vectors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __SANITIZE_ADDRESS__  // Instrumenting the unrolled kernels would take minutes.
#define JAX_OPS_INLINE_LAMBDA
#else
#define JAX_OPS_INLINE_LAMBDA __attribute__((always_inline))
#endif
#define JAX_OPS_INLINE inline JAX_OPS_INLINE_LAMBDA

namespace jax_ops {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <typename T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::Type;

template <typename V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
// The signed integer as wide as T: comparisons give vectors of it.
template <typename T>
using IntLike = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// Calls body(0), body(1), ... with compile-time indices, so that arrays of vectors stay in
// registers.
template <int kCount, typename Body>
JAX_OPS_INLINE void Unroll(Body&& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) JAX_OPS_INLINE_LAMBDA {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// Calls body(count) with `count`, which is between 1 and kMost, as a compile-time constant.
template <int kMost, typename Body>
JAX_OPS_INLINE void WithConstant(int count, Body&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

template <typename T>
JAX_OPS_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};  // Subtracting zero is exact even for -0, so it compiles to nothing.
}

// 0, 1, 2, ...
template <typename T, int kCount = kLanes<T>>
JAX_OPS_INLINE Vec<T, kCount> Iota() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) JAX_OPS_INLINE_LAMBDA {
    return Vec<T, kCount>{kIndex...};
  }(std::make_integer_sequence<int, kCount>());
}

// True in the first `count` lanes of a vector of T.
template <typename T>
JAX_OPS_INLINE auto FirstLanes(int count) {
  return Iota<IntLike<T>>() < IntLike<T>(count);
}

// Lane i of the result is lane Source()(i) of `a` followed by `b`.
template <typename Source, typename V>
JAX_OPS_INLINE V Shuffle(V a, V b) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) JAX_OPS_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source()(kIndex)...);
#else
    return __builtin_shuffle(a, b, Vec<IntLike<Lane<V>>>{Source()(kIndex)...});
#endif
  }(std::make_integer_sequence<int, kLanes<Lane<V>>>());
}

// Lane i of the result is values[sources[i]].
template <typename V>
JAX_OPS_INLINE V Permute(V values, Vec<IntLike<Lane<V>>> sources) {
#ifdef __clang__
  return __builtin_shufflevector(values, sources);
#else
  return __builtin_shuffle(values, sources);
#endif
}

// The table's first kEntries repeat along it, and only as many low bits of each source count.
template <int kEntries>
JAX_OPS_INLINE Vec<float> LookUp(Vec<float> table, Vec<uint32_t> sources) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(sources), table);
#else
#if defined(__AVX2__)
  // AMD's processors permute within each half of a register far faster than across it.
  if constexpr (kEntries <= 4) return _mm256_permutevar_ps(table, __m256i(sources));
#endif
  return Permute(table, Vec<int32_t>(sources % kEntries));
#endif
}

// a * b + c, fused where the instruction set can.
JAX_OPS_INLINE Vec<float> Fma(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

JAX_OPS_INLINE Vec<double> Fma(Vec<double> a, Vec<double> b, Vec<double> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

template <typename V>
JAX_OPS_INLINE V CopySign(V magnitude, V sign) {
  using Bits = Vec<IntLike<Lane<V>>>;
  constexpr auto kSignBit = std::numeric_limits<Lane<Bits>>::min();
  return V((Bits(magnitude) & ~kSignBit) | (Bits(sign) & kSignBit));
}

template <typename V>
JAX_OPS_INLINE V RoundEven(V v) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<Lane<V>, float>;
#if defined(__AVX512F__)
  if constexpr (kSingle) {
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  } else {
    return _mm512_roundscale_pd(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }
#elif defined(__AVX2__)
  if constexpr (kSingle) {
    return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  } else {
    return _mm256_round_pd(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }
#elif defined(__aarch64__)
  if constexpr (kSingle) {
    return vrndnq_f32(v);
  } else {
    return vrndnq_f64(v);
  }
#else
  // From this size on every value is an integer, so adding it rounds.
  constexpr Lane<V> kWhole = 1 / std::numeric_limits<Lane<V>>::epsilon();
  const V size = CopySign(v, V{});
  return size < kWhole ? CopySign((size + kWhole) - kWhole, v) : v;
#endif
}

template <typename V>
JAX_OPS_INLINE Lane<V> Sum(V v) {
  constexpr int kCount = sizeof(V) / sizeof(Lane<V>);
  if constexpr (kCount == 2) {
    return v[0] + v[1];
  } else {
    Vec<Lane<V>, kCount / 2> halves[2];
    __builtin_memcpy(halves, &v, sizeof(v));
    return Sum(halves[0] + halves[1]);
  }
}

// The 64-bit products of the lanes' low 32 bits.
JAX_OPS_INLINE Vec<uint64_t> MultiplyLow(Vec<uint64_t> a, Vec<uint64_t> b) {
#if defined(__AVX512F__)
  return Vec<uint64_t>(_mm512_mul_epu32(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Vec<uint64_t>(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Vec<uint64_t>(_mm_mul_epu32(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
#else
  return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

}  // namespace jax_ops
