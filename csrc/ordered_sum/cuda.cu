// A sum in a fixed order on CUDA. A thread adds one run of rows in one packet of columns.
#include "common/cuda/packets.cuh"
#include "ordered_sum/problem.h"

namespace jax_ops::ordered_sum {
namespace {

constexpr int64_t kRunRows = 64;

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddRuns(const T* x, Extents extents, int64_t runs, Wide<T>* out) {
  using A = Wide<T>;
  constexpr int kCount = kPacket<T>;
  for (Cursor at(GridThread(), GridThreads(), CeilDiv(extents.columns, kCount));
       at.row < extents.members * runs; at.Advance()) {
    const int64_t top = at.row % runs * kRunRows, left = at.column * kCount;
    const T* terms = x + (at.row / runs * extents.rows + top) * extents.columns + left;
    const Window window = WindowOf<kCount>(left, extents.columns);
    const int height = Least(extents.rows - top, kRunRows);
    A sums[kCount] = {};
    for (int row = 0; row < height; ++row, terms += extents.columns) {
      const Packet<T> packet = LoadPacket(terms, window);
      JAX_OPS_UNROLL
      for (int index = 0; index < kCount; ++index) sums[index] += Widen(packet.at[index]);
    }
    JAX_OPS_UNROLL
    for (int index = 0; index < kCount; ++index) {
      if (window.Has(index)) out[at.row * extents.columns + left + index] = sums[index];
    }
  }
}

template <typename T>
void LaunchSum(const T* x, Extents extents, Wide<T>* total, Stream& stream) {
  using A = Wide<T>;
  const int64_t runs = std::max<int64_t>(CeilDiv(extents.rows, kRunRows), 1);
  A* const out = runs > 1 ? stream.Scratch<A>(extents.members * runs * extents.columns) : total;
  const int64_t threads = extents.members * runs * CeilDiv(extents.columns, kPacket<T>);
  Launch<AddRuns<T>>(stream, GridFor(threads), x, extents, runs, out);
  if (runs > 1) LaunchSum<A>(out, {extents.members, runs, extents.columns}, total, stream);
}

void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call);
  WithFloatType(p.dtype, [&]<typename T>() {
    LaunchSum(static_cast<const T*>(p.x), p.extents, static_cast<Wide<T>*>(p.total), stream);
  });
}

const Registration<Stream> sum("ordered_sum", Run);

}  // namespace
}  // namespace jax_ops::ordered_sum
