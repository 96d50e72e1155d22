// What CUDA kernels share: launching, and finding their work.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/cuda/loading.h"
#include "common/cuda/platform.cuh"
#include "common/cuda/stream.h"
#include "common/registry.h"

namespace jax_ops {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In a block, unless a kernel says otherwise.
// That fit on a multiprocessor. Unless told, ptxas spills registers to fit one more.
constexpr int kLeastBlocks = 2;
// Enough blocks of kThreads to fill the card.
inline int64_t FullGrid() { return 8 * Multiprocessors(); }

struct Grid {
  int64_t blocks;  // Most kernels loop over their work, so fewer may be launched.
  int threads = kThreads;
  int shared_bytes = 0;
  bool loops = true;  // If not, every block is launched.
};

// The kernel is a template argument so that it can be listed, and loaded, before any call.
template <auto kKernel, typename... Arguments>
void Launch(Stream& stream, Grid grid, Arguments&&... arguments) {
  if (grid.blocks == 0) return;
  const int64_t blocks = grid.loops ? std::min(grid.blocks, 4 * FullGrid()) : grid.blocks;
  if (stream.is_rehearsal()) return stream.NoteLaunch(blocks, {grid.threads, grid.shared_bytes});
  Require(blocks <= INT32_MAX, "on CUDA, there must be fewer than 2^31 tiles");
  LaunchKernel(stream.handle(), Listing<kKernel>::kernel, int(blocks), grid.threads,
               grid.shared_bytes, arguments...);
}

// One thread for each item.
inline Grid GridFor(int64_t items) { return {CeilDiv(items, kThreads)}; }

JAX_OPS_DEVICE int Lane() { return ThreadIndex() % kWarp; }
JAX_OPS_DEVICE int Warp() { return ThreadIndex() / kWarp; }
template <typename T>
JAX_OPS_DEVICE T* SharedAt(int byte) {
  return reinterpret_cast<T*>(SharedMemory() + byte);
}
// How many of the lanes in a mask come before this one.
JAX_OPS_DEVICE int CountEarlier(uint32_t lanes) { return CountBits(lanes & ((1u << Lane()) - 1)); }
JAX_OPS_DEVICE int64_t GridThread() { return int64_t{BlockIndex()} * kThreads + ThreadIndex(); }
JAX_OPS_DEVICE int64_t GridThreads() { return int64_t{GridSize()} * kThreads; }

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) SetAll(T* data, T value, int64_t count) {
  for (int64_t index = GridThread(); index < count; index += GridThreads()) data[index] = value;
}

// Not cudaMemsetAsync, since there is no way to have the driver's own kernels loaded beforehand.
template <typename T>
void Fill(Stream& stream, T* data, std::type_identity_t<T> value, int64_t count) {
  Launch<SetAll<T>>(stream, GridFor(count), data, value, count);
}

template <typename T>
JAX_OPS_SHARED constexpr T Least(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}
template <typename T>
JAX_OPS_SHARED constexpr T Greatest(T a, std::type_identity_t<T> b) {
  return a > b ? a : b;
}

// The least power of two that is at least `wanted`, up to `most`.
inline int PowerOfTwo(int64_t wanted, int most) {
  int power = 1;
  while (power < wanted && power < most) power *= 2;
  return power;
}

JAX_OPS_DEVICE float Fma(float a, float b, float c) { return fmaf(a, b, c); }
JAX_OPS_DEVICE double Fma(double a, double b, double c) { return fma(a, b, c); }
JAX_OPS_DEVICE float RoundEven(float value) { return rintf(value); }
JAX_OPS_DEVICE double RoundEven(double value) { return rint(value); }

// Steps through a matrix in row-major order, dividing only once.
template <typename Index>
struct CursorOf {
  Index row, column;

  JAX_OPS_DEVICE CursorOf(Index index, Index step, Index columns)
      : row(index / columns),
        column(index % columns),
        columns_(columns),
        row_step_(step / columns),
        column_step_(step % columns) {}

  JAX_OPS_DEVICE void Advance() {
    row += row_step_;
    column += column_step_;
    if (column >= columns_) column -= columns_, ++row;
  }

 private:
  Index columns_, row_step_, column_step_;
};

using Cursor = CursorOf<int64_t>;

}  // namespace jax_ops
