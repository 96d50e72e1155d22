// y[i] = the sum over k of weight[i, k] * x[table[i, k]], and its transpose, on the CPU. Pooling
// and interpolation are made of it, since XLA's scatter is slow here.
#include <optional>

#include "common/cpu/memory.h"
#include "common/registry.h"
#include "sparse_conv/cpu_pairs.h"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kBlockBits = 7;

template <typename T, typename A>
JAX_OPS_INLINE void AddRow(const T* row, A weight, A* sums, int64_t channels) {
  ForVectors<A>(channels, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Store(sums + at, Fma(Splat(weight), Load(row + at, lanes), Load(sums + at)));
  });
}

template <typename T>
void Blend(const Problem& p, bool transposed, Workers& workers) {
  using A = Wide<T>;
  const int64_t rows = transposed ? p.x_rows : p.y_rows, members = p.members.size();
  const int64_t channels = p.x_channels, pitch = RoundUp(channels, kLanes<A>), taps = p.taps;
  if (members * rows * channels == 0) return;
  std::optional<ReversedPairs> reversed;
  if (transposed) reversed.emplace(p, kBlockBits, workers);
  WorkerScratch<A> blocks(workers);
  const int64_t down = CeilDiv(rows, 1 << kBlockBits);
  const double cost = members * (p.y_rows * taps * (2 + 0.1 * pitch) + 0.3 * rows * pitch);
  workers.ForEach(members * down, cost, [&](int64_t task, int worker) {
    const int64_t member = task / down, block = task % down, top = block << kBlockBits;
    const int64_t height = std::min<int64_t>(1 << kBlockBits, rows - top);
    const auto offsets = p.members[member];
    T *x = static_cast<T*>(p.x) + offsets[kX], *y = static_cast<T*>(p.y) + offsets[kY];
    const A* weight = static_cast<const A*>(p.weight) + offsets[kWeight];
    A* sums = blocks.Reserve(worker, height * pitch);
    std::fill_n(sums, height * pitch, A(0));
    const auto add_tap = [&](int64_t tap, std::span<const Pair> pairs) {
      for (const Pair pair : pairs) {
        const int64_t entry = (transposed ? pair.source : top + pair.target) * taps + tap;
        AddRow((transposed ? y : x) + pair.source * channels, weight[entry],
               sums + pair.target * pitch, channels);
      }
    };
    if (transposed) {
      reversed->ForTaps(member, block, add_tap);
    } else {
      Pair room[1 << kBlockBits];
      for (int64_t tap = 0; tap < taps; ++tap) {
        add_tap(tap, GatherPairs(p, p.table + offsets[kTable] + top * taps + tap, height, room));
      }
    }
    for (int64_t row = 0; row < height; ++row) {
      Convert(sums + row * pitch, (transposed ? x : y) + (top + row) * channels, channels);
    }
  });
}

template <bool kTransposed>
void Run(Call& call, Workers& workers) {
  const Problem p = ParseBlend(call, kTransposed);
  WithFloatType(p.dtype, [&]<typename T>() { Blend<T>(p, kTransposed, workers); });
}

const Registration<Workers> forward("blend_forward", Run<false>);
const Registration<Workers> transposed("blend_transposed", Run<true>);

}  // namespace
}  // namespace jax_ops::sparse_conv
