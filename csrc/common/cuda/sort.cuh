// A stable radix sort. It is written here, not taken from CUB, since its scratch must be known
// without a card, and must never grow.
#pragma once

#include <utility>

#include "common/cuda/device.cuh"

namespace jax_ops {

struct alignas(8) Keyed {
  uint32_t key, value;
};

namespace sorting {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kSharedBytes = kThreads / kWarp * kDigits * sizeof(int32_t);

// One pass, by the digit at `shift`. Each warp takes one span of the items.
struct Pass {
  const Keyed* from;
  Keyed* to;
  int32_t* counts;  // (digits, warps): a span's items, and then those of the spans before it.
  int32_t* totals;  // (digits)
  int64_t size, span;
  int warps, shift;
};

// The sum over the lanes before this one.
JAX_OPS_DEVICE int32_t SumOfEarlier(int32_t value) {
  int32_t earlier = 0;
  JAX_OPS_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const int32_t other = ShuffleXor(value, step);
    if (Lane() & step) earlier += other;
    value += other;
  }
  return earlier;
}

// The warp's counter for each digit.
JAX_OPS_DEVICE int32_t* Counters() {
  return reinterpret_cast<int32_t*>(SharedMemory()) + Warp() * kDigits;
}

// Counts a span's items in order, and calls visit(item, its digit's counter before it).
template <typename Visit>
JAX_OPS_DEVICE void CountSpan(const Pass& pass, int warp, Visit visit) {
  const int64_t end = Least((warp + 1) * pass.span, pass.size);
  SyncWarp();
  for (int64_t base = warp * pass.span; base < end; base += kWarp) {
    const bool present = base + Lane() < end;
    const Keyed item = present ? pass.from[base + Lane()] : Keyed{};
    const int32_t digit = present ? int32_t(item.key >> pass.shift) & (kDigits - 1) : -1;
    const uint32_t alike = MatchAny(digit);
    const int32_t before = present ? Counters()[digit] : 0;
    SyncWarp();
    if (present && HighestBit(alike) == Lane()) Counters()[digit] = before + CountBits(alike);
    if (present) visit(item, before + CountEarlier(alike));
    SyncWarp();
  }
}

static __global__ void __launch_bounds__(kThreads, kLeastBlocks) CountDigits(Pass pass) {
  for (int warp = GridThread() / kWarp; warp < pass.warps; warp += GridThreads() / kWarp) {
    for (int digit = Lane(); digit < kDigits; digit += kWarp) Counters()[digit] = 0;
    CountSpan(pass, warp, [](Keyed, int32_t) {});
    for (int digit = Lane(); digit < kDigits; digit += kWarp) {
      pass.counts[digit * pass.warps + warp] = Counters()[digit];
    }
  }
}

// A warp takes one digit, and each of its lanes some adjacent spans.
static __global__ void __launch_bounds__(kThreads, kLeastBlocks) AccumulateCounts(Pass pass) {
  const int each = CeilDiv(pass.warps, kWarp), first = Lane() * each;
  const int end = Least(first + each, pass.warps);
  for (int digit = GridThread() / kWarp; digit < kDigits; digit += GridThreads() / kWarp) {
    int32_t* counts = pass.counts + digit * pass.warps;
    int32_t own = 0;
    for (int warp = first; warp < end; ++warp) own += counts[warp];
    int32_t running = SumOfEarlier(own);
    for (int warp = first; warp < end; ++warp) {
      const int32_t count = counts[warp];
      counts[warp] = running;
      running += count;
    }
    if (Lane() == kWarp - 1) pass.totals[digit] = running;
  }
}

static __global__ void __launch_bounds__(kThreads, kLeastBlocks) MoveItems(Pass pass) {
  constexpr int kEach = kDigits / kWarp;
  const int first = Lane() * kEach;
  for (int warp = GridThread() / kWarp; warp < pass.warps; warp += GridThreads() / kWarp) {
    int32_t own = 0;
    for (int digit = first; digit < first + kEach; ++digit) own += pass.totals[digit];
    int32_t start = SumOfEarlier(own);
    for (int digit = first; digit < first + kEach; ++digit) {
      Counters()[digit] = start + pass.counts[digit * pass.warps + warp];
      start += pass.totals[digit];
    }
    CountSpan(pass, warp, [&](Keyed item, int32_t place) { pass.to[place] = item; });
  }
}

}  // namespace sorting

// Sorts fewer than 2^31 items, whose keys are at most `greatest`. It overwrites them, and returns
// where the result lies.
static const Keyed* SortByKey(Keyed* items, int64_t size, uint32_t greatest, Stream& stream) {
  using namespace sorting;
  if (size == 0) return items;
  Pass pass;
  pass.size = size;
  pass.warps = Least(CeilDiv(size, kDigits), 16 * Multiprocessors());
  pass.span = RoundUp(CeilDiv(size, pass.warps), kWarp);
  pass.counts = stream.Scratch<int32_t>(kDigits * pass.warps);
  pass.totals = stream.Scratch<int32_t>(kDigits);
  Keyed* spare = stream.Scratch<Keyed>(size);
  const Grid by_spans = {CeilDiv(pass.warps * kWarp, kThreads), kThreads, kSharedBytes};
  for (pass.shift = 0; uint64_t{greatest} >> pass.shift; pass.shift += kDigitBits) {
    pass.from = items;
    pass.to = spare;
    Launch<CountDigits>(stream, by_spans, pass);
    Launch<AccumulateCounts>(stream, GridFor(kDigits * kWarp), pass);
    Launch<MoveItems>(stream, by_spans, pass);
    std::swap(items, spare);
  }
  return items;
}

}  // namespace jax_ops
