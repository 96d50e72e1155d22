// Matrix transposition through registers, with conversion between storage types.
#pragma once

#include <algorithm>

#include "common/cpu/memory.h"

namespace jax_ops {

// Of two rows kSpan apart, the first or second after their off-diagonal blocks have been swapped.
template <int kCount, int kSpan, bool kSecond>
struct SwappedBlocks {
  constexpr int operator()(int lane) const {
    return (lane & kSpan ? kCount + lane - kSpan : lane) + (kSecond ? kSpan : 0);
  }
};

template <int kCount, int kSpan = kCount / 2, typename V>
JAX_OPS_INLINE void TransposeTile(V (&rows)[kCount]) {
  Unroll<kCount>([&](auto row) JAX_OPS_INLINE_LAMBDA {
    if constexpr ((row() & kSpan) == 0) {
      const V a = rows[row], b = rows[row + kSpan];
      rows[row] = Shuffle<SwappedBlocks<kCount, kSpan, false>>(a, b);
      rows[row + kSpan] = Shuffle<SwappedBlocks<kCount, kSpan, true>>(a, b);
    }
  });
  if constexpr (kSpan > 1) TransposeTile<kCount, kSpan / 2>(rows);
}

// to[column * to_stride + row] = from[row * from_stride + column].
template <typename From, typename To>
void Transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  constexpr int kSide = kLanes<Wide<From>>;
  // Short rows end before a line further along them would arrive, so the next ones are asked for.
  const int64_t ahead = columns < 256 ? kSide * from_stride * sizeof(From) : 256;
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      // A last tile that would hang over the edge moves back, and writes some elements twice.
      const int64_t top = std::max<int64_t>(std::min(row, rows - kSide), 0);
      const int64_t left = std::max<int64_t>(std::min(column, columns - kSide), 0);
      const From* source = from + top * from_stride + left;
      To* target = to + left * to_stride + top;
      Vec<Wide<From>> tile[kSide];
      if (rows >= kSide && columns >= kSide) {
        Unroll<kSide>([&](auto i) JAX_OPS_INLINE_LAMBDA {
          Prefetch(source + i * from_stride, ahead);
          tile[i] = Load(source + i * from_stride);
        });
        TransposeTile(tile);
        Unroll<kSide>([&](auto i)
                          JAX_OPS_INLINE_LAMBDA { Store(target + i * to_stride, tile[i]); });
      } else {
        const int height = std::min<int64_t>(rows, kSide);
        const int width = std::min<int64_t>(columns, kSide);
        for (int i = 0; i < kSide; ++i) {
          tile[i] = i < height ? Load(source + i * from_stride, width) : Vec<Wide<From>>{};
        }
        TransposeTile(tile);
        for (int i = 0; i < width; ++i) Store(target + i * to_stride, tile[i], height);
      }
    }
  }
}

}  // namespace jax_ops
