// The random stream for runs that are too short to fill a vector of counters. Each lane takes a
// run.
#pragma once

#include <algorithm>
#include <cstring>

#include "dropout/cpu_stream.h"

namespace jax_ops::dropout {

constexpr int kShortRun = 32;

// Run i has the key at i * key_stride, and `length` draws from index + i * index_stride on.
struct ShortRuns {
  const uint32_t* key;
  int key_words;
  int64_t key_stride;
  uint64_t index;
  int64_t index_stride;
  int length;

  // Writes the draws of one run after another.
  void Draw(int runs, uint16_t* draws) const {
    for (int first = 0; first < runs; first += kGroup) {
      DrawGroup(first, std::min(kGroup, runs - first), draws + first * length);
    }
  }

 private:
  static constexpr int kGroup = 64, kDrawsInLane = 4;
  static constexpr int kChains = 2;  // Independent states, to hide the multiplier's latency.
  static constexpr int kMostCounters = kShortRun / kDrawsPerCounter + 1;

  // A lane for each run. Those of the keys hold two words.
  struct Lanes {
    uint64_t round_key[kGroup], upper_counter[kGroup], start[kGroup];
  };
  using Drawn = uint16_t[kGroup][kDrawsInLane];

  void DrawGroup(int first, int count, uint16_t* __restrict draws) const {
    Lanes lanes = {};
    GatherWords(key + first * key_stride, count, lanes.round_key);
    if (key_words == 4) GatherWords(key + first * key_stride + 2, count, lanes.upper_counter);
    for (int run = 0; run < kGroup; ++run) lanes.start[run] = index + (first + run) * index_stride;

    // A run skips those draws of its first counter that come before its start.
    const bool all_skip_alike = index_stride % kDrawsPerCounter == 0;
    const int most_skipped = all_skip_alike ? index % kDrawsPerCounter : kDrawsPerCounter - 1;
    Drawn drawn[2 * kMostCounters];
    for (int step = 0; step < CeilDiv(most_skipped + length, kDrawsPerCounter); ++step) {
      for (int run = 0; run < count; run += kChains * kLanes<uint64_t>) {
        DrawCounters(lanes, run, step, drawn[2 * step], drawn[2 * step + 1]);
      }
    }
    for (int element = 0; element < length; ++element) {
      const auto copy = [&](int run, unsigned skipped) JAX_OPS_INLINE_LAMBDA {
        const unsigned at = skipped + element;
        draws[run * length + element] = drawn[at / kDrawsInLane][run][at % kDrawsInLane];
      };
      if (all_skip_alike) {
        for (int run = 0; run < count; ++run) copy(run, most_skipped);
      } else {
        for (int run = 0; run < count; ++run) copy(run, lanes.start[run] % kDrawsPerCounter);
      }
    }
  }

  // Two words of each of `count` keys.
  void GatherWords(const uint32_t* words, int count, uint64_t* pairs) const {
    for (int run = 0; run < count; ++run) {
      std::memcpy(&pairs[run], words + run * key_stride, sizeof(uint64_t));
    }
  }

  // For some vectors of runs from `first` on, both halves of the counter `step` after their start.
  static JAX_OPS_INLINE void DrawCounters(const Lanes& lanes, int first, int step, Drawn& front,
                                          Drawn& back) {
    Words states[kChains][4], keys[kChains][2];
    Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
      const int run = first + chain * kLanes<uint64_t>;
      states[chain][0] = LoadRaw<Words>(lanes.start + run) / kDrawsPerCounter + step;
      states[chain][2] = LoadRaw<Words>(lanes.upper_counter + run);
      keys[chain][0] = LoadRaw<Words>(lanes.round_key + run);
      states[chain][1] = states[chain][0] >> 32;
      states[chain][3] = states[chain][2] >> 32;
      keys[chain][1] = keys[chain][0] >> 32;
    });
    Unroll<kRounds>([&](auto) JAX_OPS_INLINE_LAMBDA {
      Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
        PhiloxRound(states[chain], keys[chain][0], keys[chain][1], kMultiplyWords);
        keys[chain][0] += kKeyStep0;
        keys[chain][1] += kKeyStep1;
      });
    });
    Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
      const int run = first + chain * kLanes<uint64_t>;
      const Words halves[] = {JoinWords(states[chain][0], states[chain][1]),
                              JoinWords(states[chain][2], states[chain][3])};
      std::memcpy(&front[run], &halves[0], sizeof(Words));
      std::memcpy(&back[run], &halves[1], sizeof(Words));
    });
  }
};

}  // namespace jax_ops::dropout
