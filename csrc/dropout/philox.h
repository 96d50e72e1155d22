// The pinned random stream: Philox4x32-10 (Salmon et al., 2011), cut into 16-bit draws.
// Changing anything here changes users' masks.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/dtypes.h"

namespace jax_ops::dropout {

constexpr int kRounds = 10;
constexpr uint32_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;
constexpr int kDrawsPerCounter = 8;

// One round on words that lie in the low halves of 64-bit lanes; the high halves hold rubbish.
// multiply(word, constant) gives the 64-bit product of the low halves.
template <typename Word, typename Multiply>
JAX_OPS_SHARED void PhiloxRound(Word (&state)[4], Word key0, Word key1, Multiply multiply) {
  const Word product0 = multiply(state[0], kMultiplier0);
  const Word product1 = multiply(state[2], kMultiplier1);
  state[0] = (product1 >> 32) ^ (state[1] ^ key0);
  state[1] = product1;
  state[2] = (product0 >> 32) ^ (state[3] ^ key1);
  state[3] = product0;
}

// An element is kept if its draw is at least this. The rate is in [0, 1], or NaN, which keeps none.
JAX_OPS_SHARED int32_t Threshold(float rate) {
  return rate >= 0 && rate <= 1 ? int32_t(rintf(rate * 65536)) : 65536;
}

// What dropout does to x: x * factor if the draw is at least the threshold, and otherwise 0.
template <typename A>
struct Effect {
  int32_t threshold;
  A factor;
};

template <typename A>
JAX_OPS_SHARED Effect<A> EffectOf(A rate, bool upscale) {
  if (rate != rate) return {0, rate};
  return {Threshold(float(rate)), upscale && rate < 1 ? 1 / (1 - rate) : A(1)};
}

}  // namespace jax_ops::dropout
