// An octree's max pooling on CUDA. A thread takes one packet of channels of one parent.
#include "common/cuda/packets.cuh"
#include "max_pool/problem.h"

namespace jax_ops::max_pool {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    PickLargest(const __grid_constant__ Problem p) {
  constexpr int kCount = kPacket<T>;
  const int64_t parents = p.members.size() * p.parents;
  for (Cursor at(GridThread(), GridThreads(), CeilDiv(p.channels, kCount)); at.row < parents;
       at.Advance()) {
    const auto member = p.members[at.row / p.parents];
    const int64_t parent = at.row % p.parents, left = at.column * kCount;
    const Window window = WindowOf<kCount>(left, p.channels);
    const bool real = p.real[member[kReal] + parent];
    Packet<T> best;
    int32_t chosen[kCount] = {};
    JAX_OPS_UNROLL
    for (T& value : best.at) value = Narrow<T>(real ? -INFINITY : 0);
    bool first = true;
    for (int octant = 0; real && octant < kOctants; ++octant) {
      const int32_t row = p.table[member[kTable] + parent * kOctants + octant];
      if (!p.IsRow(row)) continue;
      const T* x = static_cast<const T*>(p.x) + member[kX] + row * p.channels;
      const Packet<T> child = LoadPacket(x + left, window);
      JAX_OPS_UNROLL
      for (int index = 0; index < kCount; ++index) {
        const bool beats = first || Beats(Widen(child.at[index]), Widen(best.at[index]));
        best.at[index] = beats ? child.at[index] : best.at[index];
        chosen[index] = beats ? octant : chosen[index];
      }
      first = false;
    }
    const int64_t place = parent * p.channels + left;
    StorePacket(static_cast<T*>(p.y) + member[kY] + place, best, window);
    JAX_OPS_UNROLL
    for (int index = 0; index < kCount; ++index) {
      if (window.Has(index)) p.octants[member[kOctant] + place + index] = chosen[index];
    }
  }
}

void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call);
  WithFloatType(p.dtype, [&]<typename T>() {
    const int64_t threads = p.members.size() * p.parents * CeilDiv(p.channels, kPacket<T>);
    Launch<PickLargest<T>>(stream, GridFor(threads), p);
  });
}

const Registration<Stream> pool("max_pool", Run);

}  // namespace
}  // namespace jax_ops::max_pool
