// Dropout on the CPU. The same kernel serves the backward pass.
#include <algorithm>

#include "common/cpu/streaming.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "dropout/philox.h"
#include "dropout/problem.h"

namespace jax_ops::dropout {
namespace {

using Words = Vec<uint64_t>;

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
  const uint16_t* Draw(uint64_t index, int count) {
    const int skipped = index % kDrawsPerCounter;
    for (int drawn = 0; drawn < skipped + count; drawn += kGroup) {
      DrawGroup(index / kDrawsPerCounter + drawn / kDrawsPerCounter, draws_ + drawn);
    }
    return draws_ + skipped;
  }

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
    const auto multiply = [](Words word, uint32_t by) { return MultiplyLow(word, Splat64(by)); };
    Unroll<kRounds>([&](auto round) JAX_OPS_INLINE_LAMBDA {
      Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
        PhiloxRound(states[chain], round_keys_[round][0], round_keys_[round][1], multiply);
      });
    });
    Unroll<kChains>([&](auto chain) JAX_OPS_INLINE_LAMBDA {
      const Words front = (states[chain][0] & 0xffffffff) | states[chain][1] << 32;
      const Words back = (states[chain][2] & 0xffffffff) | states[chain][3] << 32;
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

// Calls apply(offsets, start, count, draws) for stretches that cover every run.
template <typename Apply>
void ForStretches(const Problem& problem, Workers& workers, Apply apply) {
  const int64_t length = problem.run_length, size = problem.runs.size() * length;
  if (size == 0) return;
  const uint64_t first_index = problem.FirstIndex();
  const auto process = [&](int64_t begin, int64_t end, int) {
    for (int64_t run = begin / length; run * length < end; ++run) {
      const auto offsets = problem.runs[run];
      Stream stream(problem.key + offsets[kKey]);
      const int64_t stop = std::min(length, end - run * length);
      for (int64_t start = std::max<int64_t>(begin - run * length, 0); start < stop;) {
        const int count = std::min<int64_t>(Stream::kStretch, stop - start);
        apply(offsets, start, count, stream.Draw(first_index + offsets[kIndex] + start, count));
        start += count;
      }
    }
  };
  workers.ForRanges(size, 0.5 + 40.0 / length, process, Stream::kStretch);
}

template <typename A>
JAX_OPS_INLINE Vec<IntLike<A>> LoadDraws(const uint16_t* draws) {
  if constexpr (sizeof(A) == 4) {
    return Vec<int32_t>(Extend(LoadRaw<Shorts>(draws)));
  } else {
    return __builtin_convertvector((LoadRaw<Vec<uint16_t, kLanes<A>>>(draws)), Vec<int64_t>);
  }
}

void Apply(Call& call, Workers& workers) {
  const Problem problem = Parse(call, false);
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    const bool stream = OutgrowsCache(problem.runs.size() * problem.run_length * sizeof(T));
    const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
      const A rate = static_cast<const A*>(problem.rate)[offsets[kRate]];
      const Effect<A> effect = EffectOf(rate, problem.upscale);
      const T* x = static_cast<const T*>(problem.x) + offsets[kX] + start;
      const Output<T> y(static_cast<T*>(problem.out) + offsets[kOut] + start, stream);
      ForVectors<A>(count, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        const auto dropped = LoadDraws<A>(draws + at) < IntLike<A>(effect.threshold);
        const Vec<A> scaled = LoadInOrder(x + at, lanes) * effect.factor;
        y.Put(at, dropped ? Vec<A>{} : scaled, lanes);
      });
    };
    ForStretches(problem, workers, apply);
  });
}

void Mask(Call& call, Workers& workers) {
  const Problem problem = Parse(call, true);
  const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
    const int32_t threshold = Threshold(static_cast<const float*>(problem.rate)[offsets[kRate]]);
    bool* keep = static_cast<bool*>(problem.out) + offsets[kOut] + start;
    for (int at = 0; at < count; ++at) keep[at] = draws[at] >= threshold;  // Vectorises as it is.
  };
  ForStretches(problem, workers, apply);
}

const Registration<Workers> apply("dropout", Apply);
const Registration<Workers> mask("dropout_mask", Mask);

}  // namespace
}  // namespace jax_ops::dropout
