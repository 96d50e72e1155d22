// Dropout on CUDA. A thread takes the eight elements of one Philox counter.
#include "common/cuda/device.cuh"
#include "dropout/philox.h"
#include "dropout/problem.h"

namespace jax_ops::dropout {
namespace {

struct Draws {
  uint64_t words[4];
  JAX_OPS_DEVICE int32_t operator[](int index) const {
    return uint32_t(words[index / 2]) >> index % 2 * 16 & 0xffff;
  }
};

JAX_OPS_DEVICE Draws Draw(const uint32_t* key, uint64_t counter) {
  Draws draws = {{counter, counter >> 32, key[2], key[3]}};
  const auto multiply = [](uint64_t word, uint32_t by) { return uint64_t{uint32_t(word)} * by; };
  JAX_OPS_UNROLL
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint32_t key0 = key[0] + round * kKeyStep0, key1 = key[1] + round * kKeyStep1;
    PhiloxRound<uint64_t>(draws.words, key0, key1, multiply);
  }
  return draws;
}

// A run may start anywhere within a counter's draws, and only the device knows where.
JAX_OPS_SHARED int64_t CountersInRun(const Problem& p) {
  return CeilDiv(p.run_length + kDrawsPerCounter - 1, kDrawsPerCounter);
}

// T is bool for the mask alone.
template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) Drop(const __grid_constant__ Problem p) {
  using A = Wide<T>;
  constexpr bool kMask = std::is_same_v<T, bool>;
  constexpr int kCount = Least(kPacket<T>, kDrawsPerCounter), kPackets = kDrawsPerCounter / kCount;
  const uint64_t first_index = p.FirstIndex();
  const int64_t runs = p.runs.size();
  for (Cursor at(GridThread(), GridThreads(), CountersInRun(p)); at.row < runs; at.Advance()) {
    const auto offsets = p.runs[at.row];
    const uint64_t index = first_index + offsets[kIndex];
    const int64_t start = at.column * kDrawsPerCounter - int64_t(index % kDrawsPerCounter);
    Window windows[kPackets];
    Packet<T, kCount> packets[kPackets];
    JAX_OPS_UNROLL
    for (int part = 0; part < kPackets; ++part) {
      windows[part] = WindowOf<kCount>(start + part * kCount, p.run_length);
      if constexpr (!kMask) {
        const T* x = static_cast<const T*>(p.x) + offsets[kX] + start;
        packets[part] = LoadPacket(x + part * kCount, windows[part]);
      }
    }
    const Draws draws = Draw(p.key + offsets[kKey], index / kDrawsPerCounter + at.column);
    const A rate = static_cast<const A*>(p.rate)[offsets[kRate]];
    const Effect<A> effect = kMask ? Effect<A>{Threshold(rate), 1} : EffectOf(rate, p.upscale);
    JAX_OPS_UNROLL
    for (int part = 0; part < kPackets; ++part) {
      JAX_OPS_UNROLL
      for (int element = 0; element < kCount; ++element) {
        const bool keep = draws[part * kCount + element] >= effect.threshold;
        T& value = packets[part].at[element];
        if constexpr (kMask) {
          value = keep;
        } else {
          value = Narrow<T>(keep ? Widen(value) * effect.factor : 0);
        }
      }
      T* out = static_cast<T*>(p.out) + offsets[kOut] + start;
      StorePacket(out + part * kCount, packets[part], windows[part]);
    }
  }
}

template <bool kMask>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kMask);
  const Grid grid = GridFor(p.run_length ? p.runs.size() * CountersInRun(p) : 0);
  if constexpr (kMask) {
    Launch(stream, Drop<bool>, grid, p);
  } else {
    WithFloatType(p.dtype, [&]<typename T>() { Launch(stream, Drop<T>, grid, p); });
  }
}

const Registration<Stream> apply("dropout", Run<false>);
const Registration<Stream> mask("dropout_mask", Run<true>);

}  // namespace
}  // namespace jax_ops::dropout
