// A warp's tile of a matrix product, and the pipeline that feeds it from global memory.
#pragma once

#include "common/cuda/packets.cuh"

namespace jax_ops::sparse_conv {

// The block for a tile of 32, 64 or 128 columns. Each lets eight warps share 100 KB: one block of
// the widest, or two of the others.
template <int kSide>
struct BlockShape {
  static constexpr bool kIsWidest = kSide == 128;
  static constexpr int kWarps = kIsWidest ? 8 : 4, kThreads = kWarps * kWarp;
  // The widest takes half as many steps, of twice the depth.
  static constexpr int kStages = kIsWidest ? 2 : 3, kSlabPackets = kIsWidest ? 8 : 4;

  // sm_75 has too little shared memory for the widest, so its code leaves those kernels empty.
  static JAX_OPS_DEVICE bool IsCompiled() { return !kIsWidest || IsAmpereCode(); }
};

// How to multiply operands stored as S: on tensor cores, where float is TF32, or exactly.
template <typename Stored, bool kIsExact>
struct Arithmetic {
  using S = Stored;
  static constexpr bool kExact = kIsExact;
  // The widest tile whose sums fit in registers.
  static constexpr int kWidest = !kExact ? 128 : sizeof(S) == 4 ? 64 : 32;

  // Of the types here, the tensor cores of sm_75 have only float16.
  static JAX_OPS_DEVICE bool UsesTensorCores() {
    return !kExact && (IsAmpereCode() || std::is_same_v<S, Float16>);
  }
};

// Calls body.template operator()<Arithmetic, kSide>() with a side of 32, 64 or 128 near `wanted`.
// Half precision always takes the tensor cores, whose products of it are exact. A narrower tile
// never needs more scratch, which a rehearsal sizes before a card is known.
template <typename Body>
void WithTile(const Stream& stream, DType operands, bool exact, int64_t wanted, Body&& body) {
  const auto with_side = [&]<typename Math>() {
    if constexpr (Math::kWidest >= 128) {
      if (wanted > 64 && (stream.is_rehearsal() || CardHasAmpereCode())) {
        return body.template operator()<Math, 128>();
      }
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

// Where a packet lies among rows of kSlab packets. The packets of a row change places, so that
// eight rows meet each bank once. The pattern repeats every eight rows.
template <int kSlab>
JAX_OPS_DEVICE int Swizzled(int row, int packet) {
  return row * kSlab + (packet ^ (row * kSlab / 8 % kSlab));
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

  // The bytes of shared memory at which a lane starts to read the two operands.
  struct Starts {
    int a, b;
    JAX_OPS_DEVICE Starts In(int stage) const { return {stage + a, stage + b}; }
  };

  // For AddRowsByRows. Both start at a packet of shared memory. `a` has Swizzled rows, and `b` has
  // each packet of kColumns rows together.
  template <int kSlab, int kColumns>
  static JAX_OPS_DEVICE Starts RowStarts(int a, int b) {
    const int lane = Lane();
    if (Math::UsesTensorCores()) {
      a += Swizzled<kSlab>(lane % 16, lane / 16);
      b += lane / 8 % 2 * kColumns + lane / 16 * 8 + lane % 8;
    } else {
      a += Swizzled<kSlab>(Row(0, 0), 0);
      b += Column(0, 0);
    }
    return {Kept(a * 16), Kept(b * 16)};
  }

  // sums += a @ transpose(b). TF32 in `b` is rounded.
  template <int kSlab, int kColumns>
  JAX_OPS_DEVICE void AddRowsByRows(Starts starts) {
    const auto a = [&](int row, int k) {
      return SharedAt<Packet<S>>(starts.a ^ (16 * k)) + row * kSlab;
    };
    const auto b = [&](int column, int k) {
      return SharedAt<Packet<S>>(starts.b) + k * kColumns + column;
    };
    if (!Math::UsesTensorCores()) {
      JAX_OPS_NO_UNROLL
      for (int k = 0; k < kSlab; ++k) {
        AddExactly<kPacket<S>>([&](int row) { return LoadShared(a(row, k)); },
                               [&](int column) { return LoadShared(b(column, k)); });
      }
    } else if constexpr (!Math::kExact) {
      JAX_OPS_UNROLL
      for (int k = 0; k < kSlab; k += 2) {
        AddStep(
            [&](auto& out, int m) {
              LoadMatrices<false>(out, a(16 * m, k));
              Round(out);
            },
            [&](auto& out, int n) { LoadMatrices<false>(out, b(8 * n, k)); });
      }
    }
  }

  // For AddColumnsByColumns. Both start at an element of shared memory, with rows kPitch apart.
  template <int kPitch>
  static JAX_OPS_DEVICE Starts ColumnStarts(int a, int b) {
    const int lane = Lane();
    if (!Math::UsesTensorCores()) {
      a += Row(0, 0);
      b += Column(0, 0);
    } else if (sizeof(S) == 2) {
      a += (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
      b += lane % 16 * kPitch + lane / 16 * 8;
    } else {
      a += lane % 4 * kPitch + lane / 4;
      b += lane % 4 * kPitch + lane / 4;
    }
    return {Kept<int>(a * sizeof(S)), Kept<int>(b * sizeof(S))};
  }

  // sums += transpose(a) @ b.
  template <int kDepth, int kPitch>
  JAX_OPS_DEVICE void AddColumnsByColumns(Starts starts) {
    const S *a = SharedAt<S>(starts.a), *b = SharedAt<S>(starts.b);
    if (!Math::UsesTensorCores()) {
      for (int k = 0; k < kDepth; ++k, a += kPitch, b += kPitch) {
        AddExactly<1>([&](int row) { return Packet<S, 1>{a[row]}; },
                      [&](int column) { return Packet<S, 1>{b[column]}; });
      }
    } else if constexpr (!Math::kExact) {
      JAX_OPS_UNROLL
      for (int k = 0; k < kDepth; k += kStep, a += kStep * kPitch, b += kStep * kPitch) {
        if constexpr (sizeof(S) == 2) {
          AddStep([&](auto& out, int m) { LoadMatrices<true>(out, a + 16 * m); },
                  [&](auto& out, int n) { LoadMatrices<true>(out, b + 8 * n); });
        } else {
          // ldmatrix cannot transpose 32-bit elements. `second` and `third` are the steps from a
          // lane's first register to those.
          const auto load = [](auto& out, const S* first, int second, int third) {
            JAX_OPS_UNROLL
            for (int part = 0; part < 4; ++part) {
              const S* from = first + part % 2 * second + part / 2 * third;
              out[part] = LoadShared(reinterpret_cast<const uint32_t*>(from));
            }
            Round(out);
          };
          AddStep([&](auto& out, int m) { load(out, a + 16 * m, 8, 4 * kPitch); },
                  [&](auto& out, int n) { load(out, b + 8 * n, 4 * kPitch, 8); });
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
    for (int m = 0; m < kDown; ++m) load_a(a[m], m);
    JAX_OPS_UNROLL
    for (int n = 0; n < kAcross; n += 2) {
      load_b(b, n);
      JAX_OPS_UNROLL
      for (int m = 0; m < kDown; ++m) {
        Mma<S>(sums[m][n], a[m], b[0], b[1]);
        Mma<S>(sums[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }

  // load_a(row) and load_b(column) give kDepth elements each. They count from the lane's first.
  template <int kDepth, typename LoadA, typename LoadB>
  JAX_OPS_DEVICE void AddExactly(LoadA load_a, LoadB load_b) {
    Packet<A, kDepth> rows[kDown][2];
    JAX_OPS_UNROLL
    for (int m = 0; m < kDown; ++m) {
      rows[m][0] = WidenAll(load_a(16 * m));
      rows[m][1] = WidenAll(load_a(16 * m + 8));
    }
    JAX_OPS_UNROLL
    for (int own = 0; own < 2 * kAcross; ++own) {
      const int n = own / 2;
      const Packet<A, kDepth> column = WidenAll(load_b(8 * n + own % 2));
      JAX_OPS_UNROLL
      for (int row = 0; row < 2 * kDown; ++row) {
        A& sum = sums[row / 2][n][row % 2 * 2 + own % 2];
        JAX_OPS_UNROLL
        for (int k = 0; k < kDepth; ++k) sum = Fma(rows[row / 2][row % 2].at[k], column.at[k], sum);
      }
    }
  }
};

// For each step, in order: load(stage) starts its copies, and says whether this warp has any use
// for them. If so, compute(stage) follows later. `stage` is a byte of shared memory. The whole
// block calls this, and afterwards may reuse the shared memory.
template <int kStages, int kStageBytes, typename Load, typename Compute>
JAX_OPS_DEVICE void Pipeline(int steps, Load load, Compute compute) {
  int needed[kStages] = {};  // From the next step on. Bools would be packed and unpacked.
  JAX_OPS_UNROLL
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) needed[step] = load(step * kStageBytes);
    CommitCopies();
  }
  constexpr int kLast = (kStages - 1) * kStageBytes;
  int stage = 0, spare = kLast;
  JAX_OPS_NO_UNROLL
  for (int left = steps; left > 0; --left) {
    WaitForCopies<kStages - 2>();
    SyncBlock();  // This step has arrived, and every warp has left the stage that is filled next.
    if (left >= kStages) needed[kStages - 1] = load(spare);
    CommitCopies();
    if (needed[0]) compute(stage);
    JAX_OPS_UNROLL
    for (int step = 0; step < kStages - 1; ++step) needed[step] = needed[step + 1];
    spare = stage;
    stage = kStages == 2 ? kLast - stage : stage == kLast ? 0 : stage + kStageBytes;
  }
  SyncBlock();
}

}  // namespace jax_ops::sparse_conv
