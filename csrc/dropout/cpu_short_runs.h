// The random stream for runs that are too short to fill a vector of counters. Each lane takes a
// run.
#pragma once

#include <algorithm>
#include <cstring>

#include "dropout/cpu_stream.h"

namespace jax_ops::dropout {

constexpr int kShortRun = 32;

// Writes `length` draws for each run, one run after another. Run i has the key at i * key_stride,
// and starts at index + i * index_stride.
inline void DrawShortRuns(const uint32_t* key, int64_t key_stride, uint64_t index,
                          int64_t index_stride, int runs, int length, uint16_t* draws) {
  constexpr int kRuns = 32, kMostCounters = kShortRun / kDrawsPerCounter + 1, kDrawsInWord = 4;
  const auto multiply = [](Words word, uint32_t by) {
    return MultiplyLow(word, Splat(uint64_t{by}));
  };
  for (int first = 0; first < runs; first += kRuns) {
    const int count = std::min(kRuns, runs - first);
    uint64_t keys[4][kRuns], starts[kRuns], most_skipped = 0;
    for (int run = 0; run < RoundUp(count, kLanes<uint64_t>); ++run) {
      const int64_t own = first + std::min(run, count - 1);
      for (int word = 0; word < 4; ++word) keys[word][run] = key[own * key_stride + word];
      starts[run] = index + own * index_stride;
      most_skipped = std::max(most_skipped, starts[run] % kDrawsPerCounter);
    }
    uint64_t drawn[2 * kMostCounters][kRuns];
    for (int step = 0; step < CeilDiv(most_skipped + length, kDrawsPerCounter); ++step) {
      for (int run = 0; run < count; run += kLanes<uint64_t>) {
        const auto load = [run](const uint64_t* words) { return LoadRaw<Words>(words + run); };
        const Words counters = load(starts) / kDrawsPerCounter + step;
        Words state[4] = {counters, counters >> 32, load(keys[2]), load(keys[3])};
        Unroll<kRounds>([&](auto round) JAX_OPS_INLINE_LAMBDA {
          PhiloxRound(state, load(keys[0]) + round() * uint64_t{kKeyStep0},
                      load(keys[1]) + round() * uint64_t{kKeyStep1}, multiply);
        });
        for (int half = 0; half < 2; ++half) {
          const Words four = (state[2 * half] & 0xffffffff) | state[2 * half + 1] << 32;
          std::memcpy(&drawn[2 * step + half][run], &four, sizeof(four));
        }
      }
    }
    for (int run = 0; run < count; ++run) {
      const unsigned skipped = starts[run] % kDrawsPerCounter;
      for (unsigned at = skipped; at < skipped + length; ++at) {
        *draws++ = drawn[at / kDrawsInWord][run] >> at % kDrawsInWord * 16;
      }
    }
  }
}

}  // namespace jax_ops::dropout
