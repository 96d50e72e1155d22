// Host twins of the number formats and the matrix instructions. test_tensor_cores.py checks the
// fragment layouts against CuTe's.
#pragma once

#include <cstdint>

#include "common/dtypes.h"

namespace jax_ops {

float Widen(Float16 value);
float Widen(BFloat16 value);
Float16 ToFloat16(float value);
BFloat16 ToBFloat16(float value);
uint32_t RoundToTf32(uint32_t bits);

template <bool kTransposed>
void LoadMatrices(uint32_t (&out)[4], const void* row);

template <typename S>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace jax_ops
