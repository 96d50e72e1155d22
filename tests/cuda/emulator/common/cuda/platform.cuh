// The host twin of csrc/common/cuda/platform.cuh, found first on the emulator's include path.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "common/cuda/stream.h"
#include "machine.h"
#include "tensor_cores.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define JAX_OPS_DEVICE inline
#define JAX_OPS_UNROLL
#define JAX_OPS_NO_UNROLL

namespace jax_ops {

using emulator::Multiprocessors;

template <typename... Parameters>
void LaunchKernel(CUstream_st*, void (*kernel)(Parameters...), int blocks, int threads,
                  int shared_bytes, std::type_identity_t<Parameters>... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of parameters");
  emulator::CheckLoaded(reinterpret_cast<const void*>(kernel));
  emulator::RunGrid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
}

inline bool IsAmpereCode() { return emulator::Here().is_ampere; }

inline int ThreadIndex() { return emulator::Here().thread; }
inline int BlockIndex() { return emulator::Here().block; }
inline int GridSize() { return emulator::Here().blocks; }
inline std::byte* SharedMemory() { return emulator::Here().shared; }

inline void SyncBlock() { emulator::Barrier(); }
inline void SyncWarp() {
  emulator::Rendezvous([](void* const*) {}, nullptr);
}

// Gives each lane combine(lane, input), where input(other) is what another lane passed.
template <typename Result, typename Input, typename Combine>
Result Exchange(Input input, Combine) {
  struct Slot {
    Input input;
    Result result;
  } slot = {input, {}};
  const auto operation = [](void* const* slots) {
    const auto input_of = [slots](int lane) { return static_cast<Slot*>(slots[lane])->input; };
    for (int lane = 0; lane < emulator::kLanes; ++lane) {
      static_cast<Slot*>(slots[lane])->result = Combine()(lane, input_of);
    }
  };
  emulator::Rendezvous(operation, &slot);
  return slot.result;
}

inline uint32_t MatchAny(int32_t value) {
  return Exchange<uint32_t>(value, [](int lane, auto input) {
    uint32_t mask = 0;
    for (int other = 0; other < 32; ++other) mask |= uint32_t{input(other) == input(lane)} << other;
    return mask;
  });
}

inline uint32_t Ballot(bool vote) {
  uint32_t slot = vote;  // The vote goes in, and every lane's mask comes out.
  const auto operation = [](void* const* slots) {
    uint32_t mask = 0;
    for (int lane = 0; lane < 32; ++lane) mask |= *static_cast<uint32_t*>(slots[lane]) << lane;
    for (int lane = 0; lane < 32; ++lane) *static_cast<uint32_t*>(slots[lane]) = mask;
  };
  emulator::Rendezvous(operation, &slot);
  return slot;
}

template <typename T>
T ShuffleXor(T value, int mask) {
  return Exchange<T>(std::pair(value, mask), [](int lane, auto input) {
    return input((lane ^ input(lane).second) & 31).first;
  });
}

inline int32_t AtomicMax(int32_t* address, int32_t value) {
  const int32_t old = *address;
  *address = old > value ? old : value;
  return old;
}
inline int CountBits(uint32_t bits) { return std::popcount(bits); }
inline int LowestBit(uint32_t bits) { return bits ? std::countr_zero(bits) : -1; }
inline int HighestBit(uint32_t bits) { return 31 - std::countl_zero(bits); }

inline uint32_t ToTwoFloat16(float first, float second) {
  return ToFloat16(first).bits | uint32_t{ToFloat16(second).bits} << 16;
}
inline uint32_t ToTwoBFloat16(float first, float second) {
  return ToBFloat16(first).bits | uint32_t{ToBFloat16(second).bits} << 16;
}

// Without its last bit, a result is about as far off as the hardware's may be.
inline float Roughened(float value) {
  if (std::fpclassify(value) == FP_SUBNORMAL) return 0;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~1u);
}
inline float FastReciprocal(float value) { return Roughened(1 / value); }
inline float FastExp2(float value) { return Roughened(std::exp2(value)); }

inline int64_t WideProduct(int32_t a, int32_t b) { return int64_t{a} * b; }

template <typename T>
T Uniform(T value) {
  return Exchange<T>(value, [](int, auto input) { return input(0); });
}
template <typename T>
T Kept(T value) {
  SyncWarp();
  return value;
}

template <typename P>
P LoadAligned(const void* from) {
  static_assert(sizeof(P) == 4 || sizeof(P) == 8 || sizeof(P) == 16);
  emulator::CheckAligned(from, sizeof(P));
  P packet;
  std::memcpy(static_cast<void*>(&packet), from, sizeof(P));
  return packet;
}

template <typename P>
void StoreAligned(void* to, const P& packet) {
  emulator::CheckAligned(to, sizeof(P));
  std::memcpy(to, &packet, sizeof(P));
}

template <typename P>
__attribute__((always_inline)) inline P LoadShared(const P* from) {
  emulator::AccessShared(from, sizeof(P));
  return LoadAligned<P>(from);
}

template <typename P>
__attribute__((always_inline)) inline void StoreShared(P* to, const P& packet) {
  emulator::AccessShared(to, sizeof(P));
  StoreAligned(to, packet);
}

__attribute__((always_inline)) inline void CopyAsync(void* to, const void* from, bool present) {
  emulator::CheckAligned(from, 16);
  emulator::AccessShared(to, 16);
  emulator::StartCopy(to, present ? from : nullptr);
}
using emulator::CommitCopies;
template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

}  // namespace jax_ops
