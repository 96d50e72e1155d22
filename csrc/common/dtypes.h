// Element types, and the step from a run-time dtype to a template argument.
#pragma once

#include <cstdint>
#include <type_traits>

// Marks mathematics that CPU and CUDA kernels both use.
#if defined(__CUDACC__)
#define JAX_OPS_SHARED __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__)  // The sanitizer would instrument every inlined copy.
#define JAX_OPS_SHARED inline
#else
#define JAX_OPS_SHARED inline __attribute__((always_inline))
#endif

namespace jax_ops {

enum class DType { kBool, kUint8, kInt32, kUint32, kFloat16, kBFloat16, kFloat32, kFloat64 };

// Storage only: kernels widen these on load.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which a kernel computes on data of type T.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr bool IsFloat(DType dtype) { return dtype >= DType::kFloat16; }
constexpr DType WideOf(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }
constexpr int SizeOf(DType dtype) {
  constexpr int kBytes[] = {1, 1, 4, 4, 2, 2, 4, 8};
  return kBytes[static_cast<int>(dtype)];
}

// Calls body.template operator()<T>() for a floating-point dtype.
template <typename Body>
void WithFloatType(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    case DType::kFloat64:
      return body.template operator()<double>();
    default:
      return body.template operator()<float>();
  }
}

JAX_OPS_SHARED constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAX_OPS_SHARED constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace jax_ops
