// Brings features into the form that the tiles copy, and adds up the parts of a split product.
#pragma once

#include "common/cuda/sums.cuh"
#include "sparse_conv/problem.h"

namespace jax_ops::sparse_conv {

// An element of an array of S, or of a narrower type if S is float.
template <typename S>
JAX_OPS_DEVICE S ReadAs(const void* data, DType dtype, int64_t index) {
  if constexpr (std::is_same_v<S, float>) {
    if (dtype == DType::kFloat16) return Widen(static_cast<const Float16*>(data)[index]);
    if (dtype == DType::kBFloat16) return Widen(static_cast<const BFloat16*>(data)[index]);
  }
  return static_cast<const S*>(data)[index];
}

// Rows that are whole, aligned packets.
template <typename S>
struct Rows {
  const S* data;
  int32_t channels, pitch;

  // `offset` is a member's, in the buffer as it was.
  JAX_OPS_DEVICE const S* Of(int64_t offset) const {
    return data + (pitch == channels ? offset : offset / channels * pitch);
  }
};

// Counted in bytes, a row's address is one instruction.
template <typename T>
JAX_OPS_DEVICE const T* RowAt(const T* first, int32_t row, int32_t row_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(first) +
                                    WideProduct(row, row_bytes));
}

template <typename S>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    PadRows(const void* from, DType dtype, int64_t rows, Rows<S> shape, S* to) {
  for (Cursor at(GridThread(), GridThreads(), shape.pitch); at.row < rows; at.Advance()) {
    to[at.row * shape.pitch + at.column] =
        at.column < shape.channels ? ReadAs<S>(from, dtype, at.row * shape.channels + at.column)
                                   : S{};
  }
}

// Uses the buffer as it is if it can, and otherwise a padded or widened copy.
template <typename S>
Rows<S> AsRows(const void* data, DType dtype, int64_t size, int64_t channels, Stream& stream) {
  Require(channels < 1 << 24, "on CUDA, there must be fewer than 2^24 channels");
  Rows<S> rows = {static_cast<const S*>(data), int32_t(channels),
                  int32_t(RoundUp(channels, kPacket<S>))};
  if (size == 0) return rows;
  if (rows.pitch == channels && SizeOf(dtype) == sizeof(S)) {
    Require(IsAligned(data), "features must be aligned to 16 bytes");
    return rows;
  }
  const int64_t count = size / channels;
  S* copy = stream.Scratch<S>(count * rows.pitch);
  Launch<PadRows<S>>(stream, GridFor(count * rows.pitch), data, dtype, count, rows, copy);
  rows.data = copy;
  return rows;
}

// A dense result of (members, rows, columns), or the parts of it as (members, splits, ...).
template <typename A>
struct Output {
  static constexpr int kGroup = kPacket<A>;

  void* data;
  DType dtype;
  int64_t rows, columns, splits;
  A* parts;  // Used if there are several splits.

  // Tensor cores truncate, so a sum loses about a unit in its last place at every step, always in
  // the same direction. A long sum is therefore moved, piece by piece, to the place where Write
  // will put it, and added up there with rounding. That needs no scratch and no second tile.
  //
  // This sets aside a group of sums, with what is there already if `again`, and returns what stays
  // with the caller. A place of 16 bits takes a bfloat16, which leaves at most 1/256 of the total.
  JAX_OPS_DEVICE Packet<A> SetAside(int64_t member, int64_t split, int64_t row, int64_t column,
                                    Packet<A> sums, bool again) const {
    if (again) Add(sums, Aside(member, split, row, column));
    const Window window = WindowOf<kGroup>(column, columns);
    if constexpr (std::is_same_v<A, float>) {
      if (HasShortPlaces()) {
        Packet<BFloat16, kGroup> leading;
        JAX_OPS_UNROLL
        for (int index = 0; index < kGroup; ++index) {
          // Taking an infinity from itself would leave NaN.
          leading.at[index] = ToBFloat16(fabsf(sums.at[index]) < 0x1p127f ? sums.at[index] : 0);
          sums.at[index] -= Widen(leading.at[index]);
        }
        StorePacket(Place<BFloat16>(member, split, row, column), leading, window);
        return sums;
      }
    }
    StorePacket(Place<A>(member, split, row, column), sums, window);
    return {};
  }

  JAX_OPS_DEVICE Packet<A> Aside(int64_t member, int64_t split, int64_t row, int64_t column) const {
    const Window window = WindowOf<kGroup>(column, columns);
    if constexpr (std::is_same_v<A, float>) {
      if (HasShortPlaces()) {
        return WidenAll(
            LoadPacket<BFloat16, kGroup>(Place<BFloat16>(member, split, row, column), window));
      }
    }
    return LoadPacket(Place<A>(member, split, row, column), window);
  }

  JAX_OPS_DEVICE bool HasShortPlaces() const {
    return splits == 1 && (dtype == DType::kFloat16 || dtype == DType::kBFloat16);
  }

  // Writes the group of a split's sums from `column` on.
  JAX_OPS_DEVICE void Write(const Problem& p, int64_t member, int64_t split, int64_t row,
                            int64_t column, const Packet<A>& sums) const {
    if (splits == 1) return Finish(p, member, row, column, sums);
    StorePacket(Place<A>(member, split, row, column), sums, WindowOf<kGroup>(column, columns));
  }

  // Where a split's sum goes: among the parts, or else in the result.
  template <typename T>
  JAX_OPS_DEVICE T* Place(int64_t member, int64_t split, int64_t row, int64_t column) const {
    T* const first = static_cast<T*>(splits == 1 ? data : parts);
    return first + ((member * splits + split) * rows + row) * columns + column;
  }

  // Adds the bias and rounds.
  JAX_OPS_DEVICE void Finish(const Problem& p, int64_t member, int64_t row, int64_t column,
                             Packet<A> sums) const {
    const Window window = WindowOf<kGroup>(column, columns);
    if (p.bias) {
      const auto offsets = p.members[member];
      if (p.biased[offsets[kBiased] + row]) {
        const A* bias = static_cast<const A*>(p.bias) + offsets[kBias] + column;
        Add(sums, LoadPacket(bias, window));
      }
    }
    const int64_t at = (member * rows + row) * columns + column;
    if constexpr (std::is_same_v<A, float>) {
      if (dtype == DType::kFloat16) return Store<Float16>(at, sums, window);
      if (dtype == DType::kBFloat16) return Store<BFloat16>(at, sums, window);
    }
    Store<A>(at, sums, window);
  }

  template <typename T>
  JAX_OPS_DEVICE void Store(int64_t at, const Packet<A>& sums, Window window) const {
    StorePacket(static_cast<T*>(data) + at, NarrowAll<T>(sums), window);
  }
};

template <typename A>
Output<A> MakeOutput(const Problem& p, void* data, DType dtype, int64_t rows, int64_t columns,
                     int64_t splits, Stream& stream) {
  A* parts = stream.Scratch<A>(splits > 1 ? p.members.size() * splits * rows * columns : 0);
  return {data, dtype, rows, columns, splits, parts};
}

// A block takes `width` packets of the result. Its rows of threads share out the splits.
template <typename A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddSplits(const __grid_constant__ Problem p, const __grid_constant__ Output<A> out, int width) {
  const int64_t in_row = CeilDiv(out.columns, kPacket<A>),
                tasks = p.members.size() * out.rows * in_row;
  for (int64_t first = int64_t{BlockIndex()} * width; first < tasks; first += GridSize() * width) {
    const int64_t task = first + ThreadIndex() % width, column = task % in_row * kPacket<A>;
    const int64_t member = task / in_row / out.rows, row = task / in_row % out.rows;
    const Window window = WindowOf<kPacket<A>>(column, out.columns);
    Packet<A> sums = {};
    for (int64_t split = ThreadIndex() / width; task < tasks && split < out.splits;
         split += kThreads / width) {
      Add(sums, LoadPacket<A>(out.template Place<A>(member, split, row, column), window));
    }
    sums = ColumnSum(sums, width);
    if (task < tasks && ThreadIndex() < width) out.Finish(p, member, row, column, sums);
  }
}

template <typename A>
void FinishSplits(const Problem& p, const Output<A>& out, Stream& stream) {
  if (out.splits == 1) return;
  const int64_t packets = p.members.size() * out.rows * CeilDiv(out.columns, kPacket<A>);
  const int width = ColumnsFor(packets, out.splits);
  Launch<AddSplits<A>>(stream, {CeilDiv(packets, width), kThreads, kThreads * sizeof(Packet<A>)}, p,
                       out, width);
}

// The row of a thread that takes one packet of rows of kPackets, which lie kPitch packets apart.
// Eight threads reach shared memory together, so with rows of four they take two that share no
// bank.
template <int kPackets, int kPitch>
JAX_OPS_DEVICE int RowOfPacket(int thread) {
  const int row = thread / kPackets;
  constexpr int kApart = kPitch % 2 ? 4 : 2;
  return kPackets != 4 ? row
                       : row / (2 * kApart) * (2 * kApart) + row % 2 * kApart + row / 2 % kApart;
}

// The shared memory that each warp of VisitTile needs, in elements.
template <int kAcross>
constexpr int kStagingSize = 16 * (8 * kAcross + 8);

// Passes a warp's sums through shared memory, so that whole rows go out together. Calls
// visit(row, column, group) for the whole tile. If that returns a group, it replaces those sums.
template <typename A, int kDown, int kAcross, typename Tile, typename Visit>
JAX_OPS_DEVICE void VisitTile(Tile& tile, Visit visit) {
  constexpr bool kReplaces = !std::is_void_v<decltype(visit(0, 0, Packet<A>{}))>;
  constexpr int kPitch = kStagingSize<kAcross> / 16, kGroups = 8 * kAcross / kPacket<A>;
  A* staging = reinterpret_cast<A*>(SharedMemory()) + Warp() * kStagingSize<kAcross>;
  const auto pair_at = [&](int n, int part) {
    A* first = staging + Tile::Row(0, part) * kPitch + Tile::Column(n, part);
    return reinterpret_cast<Packet<A, 2>*>(first);
  };
  JAX_OPS_UNROLL
  for (int m = 0; m < kDown; ++m) {
    JAX_OPS_UNROLL
    for (int n = 0; n < kAcross; ++n) {
      JAX_OPS_UNROLL
      for (int part = 0; part < 4; part += 2) {
        StoreShared(pair_at(n, part), {tile.sums[m][n][part], tile.sums[m][n][part + 1]});
      }
    }
    SyncWarp();
    JAX_OPS_NO_UNROLL
    for (int item = Lane(); item < 16 * kGroups; item += kWarp) {
      const int row = RowOfPacket<kGroups, kPitch / kPacket<A>>(item);
      const int column = item % kGroups * kPacket<A>;
      auto* group = reinterpret_cast<Packet<A>*>(staging + row * kPitch + column);
      if constexpr (kReplaces) {
        StoreShared(group, visit(16 * m + row, column, LoadShared(group)));
      } else {
        visit(16 * m + row, column, LoadShared(group));
      }
    }
    SyncWarp();
    if constexpr (kReplaces) {
      JAX_OPS_UNROLL
      for (int n = 0; n < kAcross; ++n) {
        JAX_OPS_UNROLL
        for (int part = 0; part < 4; part += 2) {
          const Packet<A, 2> pair = LoadShared(pair_at(n, part));
          tile.sums[m][n][part] = pair.at[0];
          tile.sums[m][n][part + 1] = pair.at[1];
        }
      }
    }
  }
}

}  // namespace jax_ops::sparse_conv
