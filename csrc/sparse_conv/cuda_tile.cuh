// A warp's tile of a matrix product, and the pipeline that feeds it from global memory.
#pragma once

#include "common/cuda/device.cuh"

namespace jax_ops::sparse_conv {

constexpr int kWarps = 4, kTileThreads = kWarps * kWarp;
constexpr int kStages = 3;

// How to multiply operands stored as S: on tensor cores, where float is TF32, or exactly.
template <typename Stored, bool kIsExact>
struct Arithmetic {
  using S = Stored;
  static constexpr bool kExact = kIsExact;
  // The widest tile whose sums fit in registers.
  static constexpr int kWidest = !kExact ? 128 : sizeof(S) == 4 ? 64 : 32;
};

// Calls body.template operator()<Arithmetic, kSide>() with a side of 32, 64 or 128 near `wanted`.
// Products of half-precision values are exact on tensor cores.
template <typename Body>
void WithTile(DType operands, bool exact, int64_t wanted, Body&& body) {
  const auto with_side = [&]<typename Math>() {
    if constexpr (Math::kWidest >= 128) {
      if (wanted > 64) return body.template operator()<Math, 128>();
    }
    if constexpr (Math::kWidest >= 64) {
      if (wanted > 32) return body.template operator()<Math, 64>();
    }
    body.template operator()<Math, 32>();
  };
  WithFloatType(operands, [&]<typename S>() {
    if constexpr (std::is_same_v<S, float>) {
      if (exact) return with_side.template operator()<Arithmetic<S, true>>();
    }
    with_side.template operator()<Arithmetic<S, std::is_same_v<S, double>>>();
  });
}

// kDown by kAcross fragments of 16x8. Both kinds of arithmetic keep the tensor cores' layout.
template <typename Math, int kDown, int kAcross>
class WarpTile {
 public:
  using S = typename Math::S;
  using A = Wide<S>;

  A sums[kDown][kAcross][4] = {};

  // Where sums[m][n][part] lies in the tile.
  static JAX_OPS_DEVICE int Row(int m, int part) { return 16 * m + part / 2 * 8 + Lane() / 4; }
  static JAX_OPS_DEVICE int Column(int n, int part) { return 8 * n + Lane() % 4 * 2 + part % 2; }

  // sums += a @ transpose(b). The rows of both are in shared memory, kPitch apart.
  template <int kDepth, int kPitch>
  JAX_OPS_DEVICE void AddRowsByRows(const S* a, const S* b) {
    if constexpr (Math::kExact) {
      AddExactly<kDepth, kPitch, 1>(a, b);
    } else {
      const int lane = Lane();
      JAX_OPS_UNROLL
      for (int k = 0; k < kDepth; k += kStep) {
        const S* a_row = a + lane % 16 * kPitch + k + lane / 16 * kPacket<S>;
        const S* b_row = b + (lane / 16 * 8 + lane % 8) * kPitch + k + lane / 8 % 2 * kPacket<S>;
        AddStep([&](auto& out, int m) { LoadMatrices<false>(out, a_row + 16 * m * kPitch); },
                [&](auto& out, int n) { LoadMatrices<false>(out, b_row + 8 * n * kPitch); });
      }
    }
  }

  // sums += transpose(a) @ b, likewise.
  template <int kDepth, int kPitch>
  JAX_OPS_DEVICE void AddColumnsByColumns(const S* a, const S* b) {
    if constexpr (Math::kExact) {
      AddExactly<kDepth, 1, kPitch>(a, b);
    } else {
      const int lane = Lane();
      JAX_OPS_UNROLL
      for (int k = 0; k < kDepth; k += kStep) {
        if constexpr (sizeof(S) == 2) {
          const S* a_row = a + (k + lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
          const S* b_row = b + (k + lane % 16) * kPitch + lane / 16 * 8;
          AddStep([&](auto& out, int m) { LoadMatrices<true>(out, a_row + 16 * m); },
                  [&](auto& out, int n) { LoadMatrices<true>(out, b_row + 8 * n); });
        } else {
          // ldmatrix cannot transpose 32-bit elements. `second` and `third` are the steps from a
          // lane's first register to those.
          const auto load = [](auto& out, const S* first, int second, int third) {
            JAX_OPS_UNROLL
            for (int part = 0; part < 4; ++part) {
              out[part] = LoadAligned<uint32_t>(first + part % 2 * second + part / 2 * third);
            }
          };
          const int own = (k + lane % 4) * kPitch + lane / 4;
          AddStep([&](auto& out, int m) { load(out, a + own + 16 * m, 8, 4 * kPitch); },
                  [&](auto& out, int n) { load(out, b + own + 8 * n, 4 * kPitch, 8); });
        }
      }
    }
  }

 private:
  static constexpr int kStep = 2 * kPacket<S>;  // The depth of one mma.

  static JAX_OPS_DEVICE void Round(uint32_t (&registers)[4]) {
    if constexpr (sizeof(S) == 4) {
      JAX_OPS_UNROLL
      for (uint32_t& bits : registers) bits = RoundToTf32(bits);
    }
  }

  // load_a gives fragment m, and load_b fragments n and n + 1.
  template <typename LoadA, typename LoadB>
  JAX_OPS_DEVICE void AddStep(LoadA load_a, LoadB load_b) {
    uint32_t a[kDown][4], b[4];
    JAX_OPS_UNROLL
    for (int m = 0; m < kDown; ++m) load_a(a[m], m), Round(a[m]);
    JAX_OPS_UNROLL
    for (int n = 0; n < kAcross; n += 2) {
      load_b(b, n), Round(b);
      JAX_OPS_UNROLL
      for (int m = 0; m < kDown; ++m) {
        Mma<S>(sums[m][n], a[m], b[0], b[1]);
        Mma<S>(sums[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }

  // Element k of row or column i of an operand is at i * kAcrossStride + k * kDepthStride.
  template <int kDepth, int kAcrossStride, int kDepthStride>
  JAX_OPS_DEVICE void AddExactly(const S* a, const S* b) {
    for (int k = 0; k < kDepth; ++k, a += kDepthStride, b += kDepthStride) {
      JAX_OPS_UNROLL
      for (int m = 0; m < kDown; ++m) {
        JAX_OPS_UNROLL
        for (int n = 0; n < kAcross; ++n) {
          JAX_OPS_UNROLL
          for (int part = 0; part < 4; ++part) {
            sums[m][n][part] = Fma(a[Row(m, part) * kAcrossStride],
                                   b[Column(n, part) * kAcrossStride], sums[m][n][part]);
          }
        }
      }
    }
  }
};

// For each step, in order: load(stage) starts its copies, and compute(stage) later uses them.
// The whole block calls this, and afterwards may reuse the shared memory.
template <typename Load, typename Compute>
JAX_OPS_DEVICE void Pipeline(int steps, Load load, Compute compute) {
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) load(step);
    CommitCopies();
  }
  for (int step = 0; step < steps; ++step) {
    WaitForCopies<kStages - 2>();
    SyncBlock();  // This step has arrived, and every warp has left the stage that is filled next.
    if (step + kStages - 1 < steps) load((step + kStages - 1) % kStages);
    CommitCopies();
    compute(step % kStages);
  }
  SyncBlock();
}

}  // namespace jax_ops::sparse_conv
