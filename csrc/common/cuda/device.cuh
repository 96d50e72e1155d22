// What CUDA kernels share: launching, 16-byte packets, and sums in a fixed order.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/cuda/platform.cuh"
#include "common/cuda/stream.h"
#include "common/registry.h"

namespace jax_ops {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In a block, unless a kernel says otherwise.
// That fit on a multiprocessor. Unless told, ptxas spills registers to fit one more.
constexpr int kLeastBlocks = 2;
// Enough blocks of kThreads to fill the card.
constexpr int64_t kFullGrid = 8 * kMultiprocessors;

struct Grid {
  int64_t blocks;  // Kernels loop over their work, so fewer may be launched.
  int threads = kThreads;
  int shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
void Launch(Stream& stream, void (*kernel)(Parameters...), Grid grid, Arguments&&... arguments) {
  if (stream.is_rehearsal() || grid.blocks == 0) return;
  LaunchKernel(stream.handle(), kernel, int(std::min(grid.blocks, 4 * kFullGrid)), grid.threads,
               grid.shared_bytes, arguments...);
}

// One thread for each item.
inline Grid GridFor(int64_t items) { return {CeilDiv(items, kThreads)}; }

// Sets every byte of `count` elements.
template <typename T>
void Fill(Stream& stream, T* data, int byte, int64_t count) {
  if (!stream.is_rehearsal() && count) FillBytes(stream.handle(), data, byte, count * sizeof(T));
}

JAX_OPS_DEVICE int Lane() { return ThreadIndex() % kWarp; }
JAX_OPS_DEVICE int Warp() { return ThreadIndex() / kWarp; }
JAX_OPS_DEVICE int64_t GridThread() { return int64_t{BlockIndex()} * kThreads + ThreadIndex(); }
JAX_OPS_DEVICE int64_t GridThreads() { return int64_t{GridSize()} * kThreads; }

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

JAX_OPS_DEVICE float Widen(float value) { return value; }
JAX_OPS_DEVICE double Widen(double value) { return value; }

template <typename T>
JAX_OPS_DEVICE T Narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return ToFloat16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return ToBFloat16(value);
  } else {
    return value;
  }
}

JAX_OPS_DEVICE float Fma(float a, float b, float c) { return fmaf(a, b, c); }
JAX_OPS_DEVICE double Fma(double a, double b, double c) { return fma(a, b, c); }
JAX_OPS_DEVICE float RoundEven(float value) { return rintf(value); }
JAX_OPS_DEVICE double RoundEven(double value) { return rint(value); }
JAX_OPS_DEVICE float CopySign(float size, float sign) { return copysignf(size, sign); }
JAX_OPS_DEVICE double CopySign(double size, double sign) { return copysign(size, sign); }

template <typename T>
constexpr int kPacket = 16 / sizeof(T);

template <typename T, int kCount = kPacket<T>>
struct Packet {
  T at[kCount];
};

// Which elements of a packet exist.
struct Window {
  int begin, end;
  JAX_OPS_DEVICE bool Has(int index) const { return begin <= index && index < end; }
};

// The part of [start, start + kCount) that lies in [0, size).
template <int kCount>
JAX_OPS_DEVICE Window WindowOf(int64_t start, int64_t size) {
  return {int(Least<int64_t>(Greatest(-start, 0), kCount)),
          int(Greatest<int64_t>(Least(size - start, kCount), 0))};
}

template <int kCount, typename T>
JAX_OPS_DEVICE bool IsOneAccess(const T* address, Window window) {
  return window.end - window.begin == kCount &&
         reinterpret_cast<uintptr_t>(address) % (kCount * sizeof(T)) == 0;
}

// One access if the packet is whole and aligned, and otherwise one for each element of the window.
// The rest are zero.
template <typename T, int kCount = kPacket<T>>
JAX_OPS_DEVICE Packet<T, kCount> LoadPacket(const T* from, Window window) {
  Packet<T, kCount> packet;
  // The branches meet on whole registers. Unpacking halves within one would wait for its load.
  Packet<uint32_t, sizeof(packet) / 4> words;
  if (IsOneAccess<kCount>(from, window)) {
    words = LoadAligned<decltype(words)>(from);
  } else {
    JAX_OPS_UNROLL
    for (int index = 0; index < kCount; ++index) {
      packet.at[index] = window.Has(index) ? from[index] : T{};
    }
    memcpy(&words, &packet, sizeof(packet));
  }
  memcpy(&packet, &words, sizeof(packet));
  return packet;
}

template <typename T, int kCount>
JAX_OPS_DEVICE void StorePacket(T* to, const Packet<T, kCount>& packet, Window window) {
  if (IsOneAccess<kCount>(to, window)) return StoreAligned(to, packet);
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) {
    if (window.Has(index)) to[index] = packet.at[index];
  }
}

// Steps through a matrix in row-major order, dividing only once.
struct Cursor {
  int64_t row, column;

  JAX_OPS_DEVICE Cursor(int64_t index, int64_t step, int64_t columns)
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
  int64_t columns_, row_step_, column_step_;
};

// The shared memory that TeamSum needs.
constexpr int kTeamSumBytes = kThreads / kWarp * sizeof(double);

// The sum over each `team` adjacent threads, a power of two. The whole block must call it.
template <typename A>
JAX_OPS_DEVICE A TeamSum(A value, int team) {
  for (int mask = Least(team, kWarp) / 2; mask > 0; mask /= 2) value += ShuffleXor(value, mask);
  if (team <= kWarp) return value;
  A* of_warps = reinterpret_cast<A*>(SharedMemory());
  if (Lane() == 0) of_warps[Warp()] = value;
  SyncBlock();
  const int warps = team / kWarp;
  value = 0;
  for (int warp = 0; warp < warps; ++warp) value += of_warps[Warp() / warps * warps + warp];
  SyncBlock();
  return value;
}

}  // namespace jax_ops
