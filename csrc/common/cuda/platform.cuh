// Everything that kernels use of CUDA and PTX. The emulator has a host twin of each name here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "common/dtypes.h"

#define JAX_OPS_DEVICE __device__ __forceinline__
#define JAX_OPS_UNROLL _Pragma("unroll")
#define JAX_OPS_NO_UNROLL _Pragma("unroll 1")

#ifdef __CUDA_ARCH__
#define JAX_OPS_ARCHITECTURE __CUDA_ARCH__
#else
#define JAX_OPS_ARCHITECTURE 800  // nvcc's pass for the host only parses the kernels.
#endif

namespace jax_ops {

// Work is cut for this many, an H100's, on every card: scratch is sized before a card is known.
constexpr int Multiprocessors() { return 132; }

inline void CheckCuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <typename... Parameters>
void LaunchKernel(cudaStream_t stream, void (*kernel)(Parameters...), int blocks, int threads,
                  int shared_bytes, std::type_identity_t<Parameters>... arguments) {
  const void* entry = reinterpret_cast<const void*>(kernel);
  void* pointers[] = {&arguments...};
  CheckCuda(cudaLaunchKernel(entry, blocks, threads, pointers, shared_bytes, stream));
}

// Whether the running kernel was compiled for sm_80 or later.
JAX_OPS_DEVICE constexpr bool IsAmpereCode() { return JAX_OPS_ARCHITECTURE >= 800; }

JAX_OPS_DEVICE int ThreadIndex() {
  const int index = threadIdx.x;
  __builtin_assume(index >= 0);  // So that dividing it by a power of two is one shift.
  return index;
}
JAX_OPS_DEVICE int BlockIndex() { return blockIdx.x; }
JAX_OPS_DEVICE int GridSize() { return gridDim.x; }

JAX_OPS_DEVICE std::byte* SharedMemory() {
  extern __shared__ __align__(128) std::byte shared[];
  return shared;
}

// All 32 lanes must take part in each warp operation.
JAX_OPS_DEVICE void SyncBlock() { __syncthreads(); }
JAX_OPS_DEVICE void SyncWarp() { __syncwarp(); }
JAX_OPS_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(~0u, vote); }
JAX_OPS_DEVICE uint32_t MatchAny(int32_t value) { return __match_any_sync(~0u, value); }
template <typename T>
JAX_OPS_DEVICE T ShuffleXor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

JAX_OPS_DEVICE int32_t AtomicMax(int32_t* address, int32_t value) {
  return atomicMax(address, value);
}
JAX_OPS_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }
JAX_OPS_DEVICE int LowestBit(uint32_t bits) { return __ffs(bits) - 1; }
JAX_OPS_DEVICE int HighestBit(uint32_t bits) { return 31 - __clz(bits); }

JAX_OPS_DEVICE float Widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
JAX_OPS_DEVICE float Widen(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
JAX_OPS_DEVICE Float16 ToFloat16(float value) { return {__half_as_ushort(__float2half_rn(value))}; }
JAX_OPS_DEVICE BFloat16 ToBFloat16(float value) {
  return {__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
}

// One instruction rounds two values. The first goes to the low half.
JAX_OPS_DEVICE uint32_t ToTwoFloat16(float first, float second) {
  const __half2 both = __floats2half2_rn(first, second);
  uint32_t bits;
  memcpy(&bits, &both, sizeof(bits));
  return bits;
}
JAX_OPS_DEVICE uint32_t ToTwoBFloat16(float first, float second) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
  uint32_t bits;
  memcpy(&bits, &both, sizeof(bits));
  return bits;
}

// These are one instruction each, within two units in the last place. Subnormals count as zero.
JAX_OPS_DEVICE float FastReciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
JAX_OPS_DEVICE float FastExp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Given plain C++, the compiler may widen a factor outside the loop, and then multiply in 64 bits.
JAX_OPS_DEVICE int64_t WideProduct(int32_t a, int32_t b) {
  int64_t product;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// These two return their argument, and the whole warp must call them. The compiler cannot see
// through the first, so it keeps the value in a register, and not all the terms that make it up.
template <typename T>
JAX_OPS_DEVICE T Kept(T value) {
  return __shfl_xor_sync(~0u, value, 0);
}
// For a value that all lanes share. Told so, the compiler holds it once for the warp.
template <typename T>
JAX_OPS_DEVICE T Uniform(T value) {
  return __shfl_sync(~0u, value, 0);
}

// The unsigned type that one instruction moves for P.
template <typename P>
using WordFor =
    std::conditional_t<sizeof(P) == 16, uint4, std::conditional_t<sizeof(P) == 8, uint2, uint32_t>>;

// One access of 4, 8 or 16 bytes, at a multiple of that size.
template <typename P>
JAX_OPS_DEVICE P LoadAligned(const void* from) {
  static_assert(sizeof(P) == sizeof(WordFor<P>));
  const WordFor<P> word = *static_cast<const WordFor<P>*>(from);
  P packet;
  memcpy(&packet, &word, sizeof(P));
  return packet;
}

// As LoadAligned, for global memory. Given plain C++, the compiler may merge this store with the
// narrow ones on the other side of a branch.
template <typename P>
JAX_OPS_DEVICE void StoreAligned(void* to, const P& packet) {
  static_assert(sizeof(P) == sizeof(WordFor<P>));
  WordFor<P> word;
  memcpy(&word, &packet, sizeof(P));
  __stwb(static_cast<WordFor<P>*>(to), word);
}

// The same for shared memory. The emulator counts the bank conflicts of these.
template <typename P>
JAX_OPS_DEVICE P LoadShared(const P* from) {
  return LoadAligned<P>(from);
}
template <typename P>
JAX_OPS_DEVICE void StoreShared(P* to, const P& packet) {
  static_assert(sizeof(P) == sizeof(WordFor<P>));
  WordFor<P> word;
  memcpy(&word, &packet, sizeof(P));
  *reinterpret_cast<WordFor<P>*>(to) = word;
}

JAX_OPS_DEVICE uint32_t SharedAddress(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes from global to shared memory. Unless `present` it copies zeros, and
// `from` may be any multiple of 16. On sm_75 the copy is done when this returns.
JAX_OPS_DEVICE void CopyAsync(void* to, const void* from, bool present) {
#if JAX_OPS_ARCHITECTURE >= 800
  asm volatile(
      "{ .reg .pred absent; setp.eq.s32 absent, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(SharedAddress(to)),
      "l"(__cvta_generic_to_global(from)), "r"(int{present})
      : "memory");
#else
  *static_cast<uint4*>(to) = present ? __ldg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

JAX_OPS_DEVICE void CommitCopies() {
  if constexpr (IsAmpereCode()) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
JAX_OPS_DEVICE void WaitForCopies() {
  if constexpr (IsAmpereCode()) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lanes 8m to 8m + 7 point at the rows of matrix m.
template <bool kTransposed>
JAX_OPS_DEVICE void LoadMatrices(uint32_t (&out)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// Rounds a float's bits to the nearest TF32. The tensor cores would truncate, which is biased.
// From sm_90 on, ties go to even, which takes one instruction instead of two.
JAX_OPS_DEVICE uint32_t RoundToTf32(uint32_t bits) {
#if JAX_OPS_ARCHITECTURE >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif JAX_OPS_ARCHITECTURE >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  __trap();
#endif
  return bits;
}

// c (16x8) += a (16 x 32 bytes) @ b (32 bytes x 8), as fragments. Floats are read as TF32.
// sm_75 has only float16, at half this depth. The products are exact, but the sum is truncated, so
// its error grows with every step: see Output::SetAside in sparse_conv/cuda_operands.cuh.
template <typename S>
JAX_OPS_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JAX_OPS_MMA(shape, type)                                                 \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (!IsAmpereCode()) {
    if constexpr (!std::is_same_v<S, Float16>) __trap();
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
  } else if constexpr (std::is_same_v<S, Float16>) {
    JAX_OPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    JAX_OPS_MMA("m16n8k16", "bf16");
  } else {
    JAX_OPS_MMA("m16n8k8", "tf32");
  }
#undef JAX_OPS_MMA
}

}  // namespace jax_ops
