// The random stream on the CPU, a vector of counters at a time.
#pragma once

#include "common/cpu/memory.h"
#include "dropout/philox.h"

namespace jax_ops::dropout {

using Words = Vec<uint64_t>;

// Philox's product of 64 bits, in each lane.
constexpr auto kMultiplyWords = [](Words word, uint32_t by) JAX_OPS_INLINE_LAMBDA {
  return MultiplyLow(word, Splat(uint64_t{by}));
};

// The four draws of two of a state's words, in each lane.
JAX_OPS_INLINE Words JoinWords(Words first, Words second) {
  return (first & 0xffffffff) | second << 32;
}

// Draws for a short stretch at a time, so that the next stretch of x arrives meanwhile.
class Stream {
 public:
  static constexpr int kStretch = 192;

  explicit Stream(const uint32_t* key) : upper_counter_{Splat64(key[2]), Splat64(key[3])} {
    for (uint32_t round = 0; round < kRounds; ++round) {
      round_keys_[round][0] = Splat64(key[0] + round * kKeyStep0);
      round_keys_[round][1] = Splat64(key[1] + round * kKeyStep1);
    }
  }

  // The draws of `count` elements, at most kStretch, from `index` on. A whole vector may be read
  // from any of them.
  const uint16_t* Draw(uint64_t index, int count) { return Draw(index, count, draws_); }

  // The same for any count, in `room`, which has RoomFor(count) elements.
  const uint16_t* Draw(uint64_t index, int64_t count, uint16_t* room) const {
    const int skipped = index % kDrawsPerCounter;
    for (int64_t drawn = 0; drawn < skipped + count; drawn += kGroup) {
      DrawGroup(index / kDrawsPerCounter + drawn / kDrawsPerCounter, room + drawn);
    }
    return room + skipped;
  }
  static constexpr int64_t RoomFor(int64_t count) { return RoundUp(count, kGroup) + kGroup; }

 private:
  static constexpr int kCounters = kLanes<uint64_t>;
  static constexpr int kChains = 3;  // Independent states, to hide the multiplier's latency.
  static constexpr int kGroup = kChains * kCounters * kDrawsPerCounter;

  static JAX_OPS_INLINE Words Splat64(uint32_t word) { return Splat(uint64_t{word}); }

  // Interleaves two vectors within each 128 bits, which is one instruction everywhere.
  template <int kOdd>
  struct Interleaved {
    constexpr int operator()(int lane) const { return (lane & ~1) + kOdd + lane % 2 * kCounters; }
  };

  JAX_OPS_INLINE void DrawGroup(uint64_t first_counter, uint16_t* draws) const {
    // The order of counters that the interleaving below undoes.
    const Words order = (Iota<uint64_t>() >> 1) + (Iota<uint64_t>() & 1) * (kCounters / 2);
    Words states[kChains][4];
    Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
      const Words counter = order + (first_counter + chain * kCounters);
      states[chain][0] = counter;
      states[chain][1] = counter >> 32;
      states[chain][2] = upper_counter_[0];
      states[chain][3] = upper_counter_[1];
    });
    Unroll<kRounds>([&](auto round) JAX_OPS_INLINE_LAMBDA {
      Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
        PhiloxRound(states[chain], round_keys_[round][0], round_keys_[round][1], kMultiplyWords);
      });
    });
    Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
      const Words front = JoinWords(states[chain][0], states[chain][1]);
      const Words back = JoinWords(states[chain][2], states[chain][3]);
      const Words ordered[] = {Shuffle<Interleaved<0>>(front, back),
                               Shuffle<Interleaved<1>>(front, back)};
      uint16_t* to = draws + chain * kCounters * kDrawsPerCounter;
      __builtin_memcpy(to, &ordered[0], sizeof(Words));
      __builtin_memcpy(to + kLanes<uint16_t>, &ordered[1], sizeof(Words));
    });
  }

  Words round_keys_[kRounds][2];
  Words upper_counter_[2];
  alignas(64) uint16_t draws_[RoundUp(kStretch, kGroup) + kGroup];
};

template <typename A>
JAX_OPS_INLINE Vec<IntLike<A>> LoadDraws(const uint16_t* draws) {
  if constexpr (sizeof(A) == 4) {
    return Vec<int32_t>(Extend(LoadRaw<Shorts>(draws)));
  } else {
    return __builtin_convertvector((LoadRaw<Vec<uint16_t, kLanes<A>>>(draws)), Vec<int64_t>);
  }
}

}  // namespace jax_ops::dropout
