// Moving 16 bytes of elements at a time, and converting them to and from their wide type.
#pragma once

#include "common/cuda/device.cuh"

namespace jax_ops {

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

// Stands in for the window where every packet is aligned, and either whole or absent.
struct Whole {
  bool present;
  JAX_OPS_DEVICE bool Has(int) const { return present; }
};

template <typename T, int kCount = kPacket<T>>
JAX_OPS_DEVICE Packet<T, kCount> LoadPacket(const T* from, Whole whole) {
  Packet<T, kCount> packet;
  Packet<uint32_t, sizeof(packet) / 4> words = {};
  if (whole.present) words = LoadAligned<decltype(words)>(from);
  memcpy(&packet, &words, sizeof(packet));
  return packet;
}

template <typename T, int kCount>
JAX_OPS_DEVICE void StorePacket(T* to, const Packet<T, kCount>& packet, Whole whole) {
  if (whole.present) StoreAligned(to, packet);
}

// WindowOf, or its stand-in.
template <bool kAligned, int kCount, typename Index>
JAX_OPS_DEVICE auto PartOf(Index start, Index size) {
  if constexpr (kAligned) {
    return Whole{start < size};
  } else {
    return WindowOf<kCount>(start, size);
  }
}

JAX_OPS_SHARED bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

template <typename T, int kCount>
JAX_OPS_DEVICE Packet<Wide<T>, kCount> WidenAll(const Packet<T, kCount>& packet) {
  Packet<Wide<T>, kCount> values;
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) values.at[index] = Widen(packet.at[index]);
  return values;
}

template <typename T, int kCount>
JAX_OPS_DEVICE Packet<T, kCount> NarrowAll(const Packet<Wide<T>, kCount>& values) {
  if constexpr (sizeof(T) == 2) {
    uint32_t pairs[kCount / 2];
    JAX_OPS_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const float first = values.at[2 * pair], second = values.at[2 * pair + 1];
      pairs[pair] =
          std::is_same_v<T, Float16> ? ToTwoFloat16(first, second) : ToTwoBFloat16(first, second);
    }
    Packet<T, kCount> packet;
    memcpy(&packet, pairs, sizeof(packet));
    return packet;
  } else {
    return values;
  }
}

template <typename A, int kCount>
JAX_OPS_DEVICE void Add(Packet<A, kCount>& sums, const Packet<A, kCount>& values) {
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) sums.at[index] += values.at[index];
}

template <typename A, int kCount>
JAX_OPS_DEVICE void AddScaled(Packet<A, kCount>& sums, A weight, const Packet<A, kCount>& values) {
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) {
    sums.at[index] = Fma(weight, values.at[index], sums.at[index]);
  }
}

}  // namespace jax_ops
