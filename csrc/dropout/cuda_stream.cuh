// The random stream on CUDA, a counter at a time.
#pragma once

#include "common/cuda/device.cuh"
#include "dropout/philox.h"

namespace jax_ops::dropout {

struct Draws {
  uint64_t words[4];
  JAX_OPS_DEVICE int32_t operator[](int index) const {
    return uint32_t(words[index / 2]) >> index % 2 * 16 & 0xffff;
  }
};

JAX_OPS_DEVICE Draws Draw(const uint32_t (&key)[4], uint64_t counter) {
  Draws draws = {{counter, counter >> 32, key[2], key[3]}};
  const auto multiply = [](uint64_t word, uint32_t by) { return uint64_t{uint32_t(word)} * by; };
  JAX_OPS_UNROLL
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t key0 = key[0] + round * kKeyStep0, key1 = key[1] + round * kKeyStep1;
    PhiloxRound<uint64_t>(draws.words, key0, key1, multiply);
  }
  return draws;
}

}  // namespace jax_ops::dropout
