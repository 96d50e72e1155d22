// Loads and stores for arrays that are too large for the cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/cpu/cache.h"
#include "common/cpu/memory.h"

namespace jax_ops {

#ifdef __AVX2__
constexpr bool kCanStream = true;
#else
constexpr bool kCanStream = false;
#endif

// As Load, for an array that is read from end to end. The processor's own prefetcher stops at the
// end of each page, and a loop with much arithmetic keeps few loads in flight.
template <typename T>
JAX_OPS_INLINE Vec<Wide<T>> LoadInOrder(const T* from, auto lanes) {
  Prefetch(from, 2048);
  return Load(from, lanes);
}

// A stretch of a result, written a vector at a time and in order. A plain store first reads the
// line that it is about to overwrite, and a streaming one does not. `Workers` makes what a task has
// streamed visible to other threads.
template <typename T>
class Output {
 public:
  Output(T* data, bool stream)
      : data_(data), stream_(stream && reinterpret_cast<uintptr_t>(data) % sizeof(Raw) == 0) {}

  // `at` is a whole number of vectors.
  JAX_OPS_INLINE void Put(int64_t at, Vec<Wide<T>> v, AllLanes = {}) const {
    stream_ ? Stream(data_ + at, v) : Store(data_ + at, v);
  }
  JAX_OPS_INLINE void Put(int64_t at, Vec<Wide<T>> v, int count) const {
    Store(data_ + at, v, count);
  }

 private:
  using Raw = typename Storage<T>::Raw;

  static JAX_OPS_INLINE void Stream(T* to, Vec<Wide<T>> v) {
#ifdef __AVX2__
    const Raw raw = Storage<T>::Encode(v);
    if constexpr (sizeof(Raw) == 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(raw));
    } else if constexpr (sizeof(Raw) == 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(raw));
    } else {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(raw));
    }
#else
    Store(to, v);
#endif
  }

  T* data_;
  bool stream_;
};

// As Convert, at any alignment.
template <typename T>
void WriteOut(const Wide<T>* from, T* to, int64_t size, bool stream) {
  const int64_t to_line = -reinterpret_cast<uintptr_t>(to) % 64 / sizeof(T);
  const int64_t head = stream ? std::min(size, to_line) : size;
  const int64_t lines = (size - head) & -int64_t{64 / sizeof(T)};
  Convert(from, to, head);
  const Output<T> out(to + head, stream);
  for (int64_t at = 0; at < lines; at += kLanes<Wide<T>>) out.Put(at, Load(from + head + at));
  Convert(from + head + lines, to + head + lines, size - head - lines);
}

}  // namespace jax_ops
