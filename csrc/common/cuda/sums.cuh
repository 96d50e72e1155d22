// Sums over the threads of a block, in a fixed order.
#pragma once

#include "common/cuda/packets.cuh"

namespace jax_ops {

// The shared memory that TeamSum needs.
constexpr int kTeamSumBytes = kThreads / kWarp * sizeof(double);

// The sum over each `team` adjacent threads, a power of two. The whole block must call it.
template <typename A>
JAX_OPS_DEVICE A TeamSum(A value, int team) {
  for (int mask = Least(team, kWarp) / 2; mask > 0; mask /= 2) value += ShuffleXor(value, mask);
  if (team <= kWarp) return value;
  A* of_warps = reinterpret_cast<A*>(SharedMemory());
  if (Lane() == 0) StoreShared(of_warps + Warp(), value);
  SyncBlock();
  const int warps = team / kWarp;
  value = 0;
  for (int warp = 0; warp < warps; ++warp) {
    value += LoadShared(of_warps + Warp() / warps * warps + warp);
  }
  SyncBlock();
  return value;
}

// Takes the block as rows of `width` threads, a power of two, and adds up each column. The first
// row gets the sums. The whole block must call it, with a packet of shared memory for each thread.
template <typename A, int kCount>
JAX_OPS_DEVICE Packet<A, kCount> ColumnSum(Packet<A, kCount> sums, int width) {
  if (width == kThreads) return sums;
  A* own = reinterpret_cast<A*>(SharedMemory()) + ThreadIndex();
  for (int half = kThreads / 2; half >= width; half /= 2) {
    if (half <= ThreadIndex() && ThreadIndex() < 2 * half) {
      JAX_OPS_UNROLL
      for (int index = 0; index < kCount; ++index)
        StoreShared(own + index * kThreads, sums.at[index]);
    }
    SyncBlock();
    if (ThreadIndex() < half) {
      JAX_OPS_UNROLL
      for (int index = 0; index < kCount; ++index)
        sums.at[index] += LoadShared(own + index * kThreads + half);
    }
  }
  SyncBlock();
  return sums;
}

// The `width` for ColumnSum where there are `sums` of about `terms` terms each. Threads share a sum
// only until the card is full, and two columns at least keep a row's loads to whole sectors.
inline int ColumnsFor(int64_t sums, int64_t terms) {
  const int64_t rows = Least(terms / 4, FullGrid() * kThreads / Greatest(sums, 1));
  return kThreads / PowerOfTwo(rows, kThreads / 2);
}

}  // namespace jax_ops
