// Loads and stores that convert between a storage type and vectors of its wide type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "common/cpu/simd.h"

namespace jax_ops {

// As many 16-bit values as a vector has floats.
using Shorts = Vec<uint16_t, kLanes<float>>;

JAX_OPS_INLINE Vec<uint32_t> Extend(Shorts v) {
#if defined(__AVX512F__)
  return Vec<uint32_t>(_mm512_cvtepu16_epi32(__m256i(v)));
#elif defined(__AVX2__)
  return Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, Vec<uint32_t>);
#endif
}

// Every lane must be below 65536.
JAX_OPS_INLINE Shorts Shorten(Vec<uint32_t> v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                 _mm256_extracti128_si256(__m256i(v), 1)));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

// How a vector of Wide<T> lies in memory as T. Encoding rounds to the nearest, ties to even.
template <typename T>
struct Storage {
  using Raw = Vec<T>;
  static JAX_OPS_INLINE Vec<T> Decode(Raw raw) { return raw; }
  static JAX_OPS_INLINE Raw Encode(Vec<T> v) { return v; }
};

template <>
struct Storage<BFloat16> {
  using Raw = Shorts;
  static JAX_OPS_INLINE Vec<float> Decode(Raw raw) { return Vec<float>(Extend(raw) << 16); }
  static JAX_OPS_INLINE Raw Encode(Vec<float> v) {
    const auto bits = Vec<uint32_t>(v);
    const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return Shorten(v == v ? rounded : Splat(0x7fc0u));
  }
};

template <>
struct Storage<Float16> {
  using Raw = Shorts;

  static JAX_OPS_INLINE Vec<float> Decode(Raw raw) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(raw));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(raw));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(raw));
#else
    const auto bits = Extend(raw);
    const auto size = Vec<int32_t>(bits & 0x7fff);
    const auto normal = (size << 13) + (size >= 0x7c00 ? Splat(2 * kRebias) : Splat(kRebias));
    const auto subnormal = __builtin_convertvector(size, Vec<float>) * 0x1p-24f;
    return CopySign(size < 0x400 ? subnormal : Vec<float>(normal), Vec<float>(bits << 16));
#endif
  }

  static JAX_OPS_INLINE Raw Encode(Vec<float> v) {
#if defined(__AVX512F__)
    return Raw(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return Raw(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return vreinterpret_u16_f16(vcvt_f16_f32(v));
#else
    const Vec<float> size = CopySign(v, Vec<float>{});
    const auto bits = Vec<uint32_t>(size);
    const auto normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats just above a half are spaced as float16's subnormals are.
    const auto subnormal = Vec<uint32_t>(size + 0.5f) - Vec<uint32_t>(Splat(0.5f));
    const auto beyond = v == v ? Splat(0x7c00u) : Splat(0x7e00u);
    const auto code = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
    return Shorten(code | (Vec<uint32_t>(v) >> 16 & 0x8000));
#endif
  }

  // The difference of the two formats' exponent biases, in a float's exponent field.
  static constexpr int32_t kRebias = (127 - 15) << 23;
};

// Stands for a lane count that is known to be the whole vector.
struct AllLanes {};

template <typename Raw>
JAX_OPS_INLINE Raw LoadRaw(const void* from) {
  Raw raw;
  __builtin_memcpy(&raw, from, sizeof(raw));
  return raw;
}

template <typename T>
JAX_OPS_INLINE Vec<Wide<T>> Load(const T* from, AllLanes = {}) {
  return Storage<T>::Decode(LoadRaw<typename Storage<T>::Raw>(from));
}

template <typename T>
JAX_OPS_INLINE void Store(T* to, Vec<Wide<T>> v, AllLanes = {}) {
  // Unlike memcpy, this type tells the compiler that the store leaves pointers and sizes alone.
  typedef typename Storage<T>::Raw Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = Storage<T>::Encode(v);
}

// Reads only the first `count` elements. The other lanes are zero.
template <typename T>
JAX_OPS_INLINE Vec<Wide<T>> Load(const T* from, int count) {
  using Raw = typename Storage<T>::Raw;
#if defined(__AVX512F__)
  const uint32_t mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) {
    return Storage<T>::Decode(Raw(_mm256_maskz_loadu_epi16(mask, from)));
  } else if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#else
#ifdef __AVX2__
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(FirstLanes<T>(count)));
#endif
  Raw raw = {};
  Unroll<kLanes<Wide<T>>>([&](auto lane) JAX_OPS_INLINE_LAMBDA {
    if (lane < count) raw[lane()] = LoadRaw<Lane<Raw>>(from + lane);
  });
  return Storage<T>::Decode(raw);
#endif
}

// Writes only the first `count` elements.
template <typename T>
JAX_OPS_INLINE void Store(T* to, Vec<Wide<T>> v, int count) {
  const auto raw = Storage<T>::Encode(v);
#if defined(__AVX512F__)
  const uint32_t mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, mask, __m256i(raw));
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, raw);
  } else {
    _mm512_mask_storeu_pd(to, mask, raw);
  }
#else
  // AVX2's masked store is slower than this on AMD processors.
  Unroll<kLanes<Wide<T>>>([&](auto lane) JAX_OPS_INLINE_LAMBDA {
    if (lane < count) to[lane] = T{raw[lane()]};
  });
#endif
}

// Asks for the cache line that lies `bytes` past an element, which may be outside its array.
JAX_OPS_INLINE void Prefetch(const void* element, int64_t bytes) {
  __builtin_prefetch(static_cast<const char*>(element) + bytes);
}

// The same, for a line that is not needed soon enough to take room in L1.
JAX_OPS_INLINE void PrefetchToL2(const void* element, int64_t bytes) {
  __builtin_prefetch(static_cast<const char*>(element) + bytes, 0, 2);
}

// Zeroes the lanes from `count` on.
template <typename V>
JAX_OPS_INLINE V KeepLanes(V v, int count) {
  return FirstLanes<Lane<V>>(count) ? v : V{};
}
template <typename V>
JAX_OPS_INLINE V KeepLanes(V v, AllLanes) {
  return v;
}

// Calls body(offset, lanes) for each vector of A in [0, size). `lanes` is AllLanes, or the count
// that remains for a last, partial vector; it suits Load, Store and KeepLanes either way.
template <typename A, typename Body>
JAX_OPS_INLINE void ForVectors(int64_t size, Body&& body) {
  int64_t offset = 0;
  for (; offset + kLanes<A> <= size; offset += kLanes<A>) body(offset, AllLanes());
  if (offset < size) body(offset, int(size - offset));
}

template <typename From, typename To>
JAX_OPS_INLINE void Convert(const From* from, To* to, int64_t size) {
  ForVectors<Wide<From>>(size, [&](int64_t offset, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Store(to + offset, Load(from + offset, lanes), lanes);
  });
}

// As Convert, but fills the last vector of `to` with zeros.
template <typename T>
JAX_OPS_INLINE void WidenPadded(const T* from, Wide<T>* to, int64_t size) {
  ForVectors<Wide<T>>(size, [&](int64_t offset, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Store(to + offset, Load(from + offset, lanes));
  });
}

}  // namespace jax_ops
