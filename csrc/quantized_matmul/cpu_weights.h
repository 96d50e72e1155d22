// Reads one member's packed weights as vectors of columns.
#pragma once

#include "common/cpu/memory.h"
#include "quantized_matmul/problem.h"

namespace jax_ops::quantized_matmul {

// A word for each lane of a vector of A.
template <typename A>
using Words = Vec<uint32_t, kLanes<A>>;

// The words' codes at one place.
template <typename A, int kBits, int kPlace>
JAX_OPS_INLINE Vec<A> Decode(Words<A> words) {
  using Signed = Vec<int32_t, kLanes<A>>;
  if constexpr (kVectorBytes >= 32 && std::is_same_v<A, float> && (1 << kBits) <= kLanes<A>) {
    // One register holds every code's value. The look-up ignores the bits above its index.
    const Signed codes = Signed(Iota<uint32_t>() << (32 - kBits)) >> (32 - kBits);
    return LookUp<1 << kBits>(__builtin_convertvector(codes, Vec<A>), words >> kBits * kPlace);
  } else {
    const Signed on_top = Signed(words << (32 - kBits * (kPlace + 1)));
    return __builtin_convertvector(on_top >> (32 - kBits), Vec<A>);
  }
}

// As many columns as a vector has lanes. They lie in one panel.
template <typename A>
struct Columns {
  const uint32_t* words;
  const float* steps;

  Columns() = default;
  JAX_OPS_INLINE Columns(const Problem& p, const Offsets<kBuffers>& member, int64_t first) {
    const int64_t panel = first / kPanelColumns, within = first % kPanelColumns;
    words = p.codes + member[kWords] + panel * p.panels.stride[kWords] + within;
    steps = p.steps + member[kSteps] + panel * p.panels.stride[kSteps] + within;
  }

  JAX_OPS_INLINE Words<A> Word(int64_t word) const {
    return LoadRaw<Words<A>>(words + word * kPanelColumns);
  }
  JAX_OPS_INLINE Vec<A> Step(int64_t block) const {
    const auto step = LoadRaw<Vec<float, kLanes<A>>>(steps + block * kPanelColumns);
    return __builtin_convertvector(step, Vec<A>);
  }
};

// Calls body(offset, feature, count) for the runs of features in `size` slots from `first` on.
template <typename Body>
JAX_OPS_INLINE void ForRuns(const Problem& p, int64_t first, int64_t size, Body&& body) {
  const int64_t block_slots = p.words_per_block * p.codes_per_word();
  if (block_slots == p.block_size) return body(0, first, std::min(size, p.features - first));
  for (int64_t block = first / block_slots; block * block_slots < first + size; ++block) {
    const int64_t skipped = std::max<int64_t>(first - block * block_slots, 0);
    const int64_t offset = block * block_slots + skipped - first;
    const int64_t feature = block * p.block_size + skipped;
    const int64_t count = std::min({p.block_size - skipped, p.features - feature, size - offset});
    if (count > 0) body(offset, feature, count);
  }
}

// Widens `size` slots of a row of x. The spare ones get zeros.
template <typename T>
void ReadSlots(const Problem& p, const T* row, int64_t first, int64_t size, Wide<T>* to) {
  int64_t filled = 0;
  ForRuns(p, first, size, [&](int64_t offset, int64_t feature, int64_t count) {
    std::fill(to + filled, to + offset, 0);
    Convert(row + feature, to + offset, count);
    filled = offset + count;
  });
  std::fill(to + filled, to + size, 0);
}

}  // namespace jax_ops::quantized_matmul
