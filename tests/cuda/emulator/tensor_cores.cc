#include "tensor_cores.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/cpu/memory.h"
#include "machine.h"

namespace jax_ops {
namespace {

// Element `index` of a register. Tensor cores ignore the low 13 bits of a float.
template <typename S>
float Element(uint32_t bits, int index) {
  if constexpr (sizeof(S) == 4) {
    return std::bit_cast<float>(bits & 0xffffe000);
  } else {
    return Widen(S{uint16_t(bits >> 16 * index)});
  }
}

float TowardsZero(double value) {
  const float nearest = value;
  const bool went_up = std::isfinite(nearest) && std::abs(nearest) > std::abs(value);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - went_up);
}

// sum + left . right, as tensor cores are reported to add. The products are exact. Each term is cut
// off two bits below the last place that the largest has as a float, and the total is truncated.
template <int kDepth>
float AddProducts(float sum, const float (&left)[kDepth], const float (&right)[kDepth]) {
  double terms[kDepth], plain = sum, largest = std::abs(sum);
  for (int k = 0; k < kDepth; ++k) {
    terms[k] = double{left[k]} * right[k];
    plain += terms[k];
    largest = std::max(largest, std::abs(terms[k]));
  }
  if (largest == 0 || !std::isfinite(plain)) return plain;
  constexpr uint64_t kExponent = uint64_t{0x7ff} << 52;
  const double unit = std::bit_cast<double>(std::bit_cast<uint64_t>(largest) & kExponent) * 0x1p-25;
  const double scale = 1 / unit;
  int32_t units = int32_t(sum * scale);
  for (double term : terms) units += int32_t(term * scale);
  return TowardsZero(units * unit);
}

}  // namespace

float Widen(Float16 value) { return Load(&value, 1)[0]; }
float Widen(BFloat16 value) { return Load(&value, 1)[0]; }
Float16 ToFloat16(float value) { return {Storage<Float16>::Encode(Splat(value))[0]}; }
BFloat16 ToBFloat16(float value) { return {Storage<BFloat16>::Encode(Splat(value))[0]}; }

uint32_t RoundToTf32(uint32_t bits) {
  if (!emulator::Here().is_ampere) emulator::Fault("an instruction that sm_75 lacks");
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000;
}

template <bool kTransposed>
void LoadMatrices(uint32_t (&out)[4], const void* row) {
  struct Slot {
    uint32_t* out;
    const void* row;
  } slot = {out, row};
  emulator::AccessShared(row, 16);
  const auto operation = [](void* const* slots) {
    uint16_t rows[32][8];
    for (int lane = 0; lane < 32; ++lane) {
      std::memcpy(rows[lane], static_cast<Slot*>(slots[lane])->row, 16);
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int i, int j) -> uint32_t {
          return kTransposed ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j];
        };
        const int i = lane / 4, j = lane % 4 * 2;
        static_cast<Slot*>(slots[lane])->out[matrix] = element(i, j) | element(i, j + 1) << 16;
      }
    }
  };
  emulator::Rendezvous(operation, &slot);
}

template <typename S>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Slot {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
  } slot = {c, a, {b0, b1}};
  if (!emulator::Here().is_ampere && !std::is_same_v<S, Float16>) {
    emulator::Fault("an instruction that sm_75 lacks");
  }
  const auto operation = [](void* const* slots) {
    constexpr int kInRegister = 4 / sizeof(S), kDepth = 8 * kInRegister;
    float left[16][kDepth], right[8][kDepth];
    for (int lane = 0; lane < 32; ++lane) {
      const Slot& own = *static_cast<Slot*>(slots[lane]);
      for (int index = 0; index < kInRegister; ++index) {
        const int k = lane % 4 * kInRegister + index;
        for (int part = 0; part < 4; ++part) {
          left[lane / 4 + part % 2 * 8][k + part / 2 * kDepth / 2] = Element<S>(own.a[part], index);
        }
        for (int part = 0; part < 2; ++part) {
          right[lane / 4][k + part * kDepth / 2] = Element<S>(own.b[part], index);
        }
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int part = 0; part < 4; ++part) {
        const int row = lane / 4 + part / 2 * 8, column = lane % 4 * 2 + part % 2;
        float& sum = static_cast<Slot*>(slots[lane])->c[part];
        sum = AddProducts(sum, left[row], right[column]);
      }
    }
  };
  emulator::Rendezvous(operation, &slot);
}

template void LoadMatrices<false>(uint32_t (&)[4], const void*);
template void LoadMatrices<true>(uint32_t (&)[4], const void*);
template void Mma<Float16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void Mma<BFloat16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void Mma<float>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

}  // namespace jax_ops
