// Each box's weights, worked out once in float64 by a kernel of its own.
#pragma once

#include "common/cuda/sums.cuh"
#include "prroi/problem.h"

namespace jax_ops::prroi {

struct alignas(8) Range {
  int32_t first, end;
  JAX_OPS_DEVICE bool Meets(Range other) const { return first < other.end && other.first < end; }
};

struct Extent {
  int8_t kind;  // A Box::Kind.
  bool mirrored_down, mirrored_across;
  int32_t image;  // -1 unless the box is regular.
  Range down, across;
};

// One axis of every box. `W` is a Weight, or for the map's gradient only its value.
template <typename W>
struct SideTables {
  int32_t bins, size;
  Range* pixels_of_bin;
  Range* bins_of_pixel;  // Only for the map's gradient, and the pixels that the box touches.
  W* weights;

  // Neighbouring bins share at most two pixels, so each bin's weights, by pixel, can start two on.
  JAX_OPS_SHARED int64_t WeightsInBox() const { return size + int64_t{2} * bins; }
  JAX_OPS_DEVICE W* Weights(int64_t box, int32_t bin) const {
    return weights + box * WeightsInBox() + int64_t{2} * bin;
  }
  JAX_OPS_DEVICE Range& Pixels(int64_t box, int32_t bin) const {
    return pixels_of_bin[box * bins + bin];
  }
  JAX_OPS_DEVICE Range& Bins(int64_t box, int32_t pixel) const {
    return bins_of_pixel[box * size + pixel];
  }
};

// Boxes are numbered through all members of the batch.
template <typename W>
struct TablesOf {
  int64_t boxes;
  Extent* extents;
  SideTables<W> down, across;
};

template <typename A>
using Tables = TablesOf<Weight<A>>;

// What one row of bins needs of the tables.
template <typename A>
struct RowTables {
  Range rows;
  const Range* columns;           // By bin.
  const Weight<A>*down, *across;  // By pixel.

  JAX_OPS_DEVICE const Weight<A>* AcrossIn(int32_t bin) const { return across + int64_t{2} * bin; }
};

// The shared memory that each thread brings to its team's copy of those. TeamSum's comes first.
template <typename A>
constexpr int kRoomBytes = 4 * sizeof(Weight<A>);
template <typename A>
constexpr int kRowTablesBytes = kTeamSumBytes + kThreads * kRoomBytes<A>;

// A team copies its row's tables to shared memory if they fit, so that its inner loops wait only
// for the map. The block must synchronise before it uses them.
template <typename A>
JAX_OPS_DEVICE RowTables<A> StageRow(const Tables<A>& tables, int64_t box, int32_t row,
                                     const Extent& extent, int team) {
  const RowTables<A> global = {tables.down.Pixels(box, row), &tables.across.Pixels(box, 0),
                               tables.down.Weights(box, row), tables.across.Weights(box, 0)};
  const int32_t bins = tables.across.bins, top = global.rows.first, left = extent.across.first;
  const int64_t height = global.rows.end - top,
                width = extent.across.end - left + int64_t{2} * (bins - 1);
  if (bins * sizeof(Range) + (height + width) * sizeof(Weight<A>) > size_t(team * kRoomBytes<A>))
    return global;
  const int own = ThreadIndex() % team;
  std::byte* room = SharedMemory() + kTeamSumBytes + (ThreadIndex() - own) * kRoomBytes<A>;
  Range* columns = reinterpret_cast<Range*>(room);
  Weight<A>*down = reinterpret_cast<Weight<A>*>(columns + bins), *across = down + height;
  JAX_OPS_NO_UNROLL
  for (int index = own; index < Greatest(Greatest(height, width), bins); index += team) {
    if (index < bins) columns[index] = global.columns[index];
    if (index < height) down[index] = global.down[top + index];
    if (index < width) across[index] = global.across[left + index];
  }
  return {global.rows, columns, down - top, across - left};
}

// The whole warp calls this. Returns all the pixels that the box touches.
template <typename W, typename Side>
JAX_OPS_DEVICE Range FillSide(const Side& side, const SideTables<W>& tables, int64_t box) {
  constexpr int kTeam = 4;  // Lanes for a bin, which seldom has many more pixels.
  for (int32_t bin = Lane() / kTeam; bin < tables.bins; bin += kWarp / kTeam) {
    const PixelRange pixels = side.Pixels(bin);
    if (Lane() % kTeam == 0) tables.Pixels(box, bin) = {int32_t(pixels.first), int32_t(pixels.end)};
    for (int64_t pixel = pixels.first + Lane() % kTeam; pixel < pixels.end; pixel += kTeam) {
      const Weight<double> weight = side.At(bin, pixel);
      W& own = tables.Weights(box, bin)[pixel];
      if constexpr (std::is_floating_point_v<W>) {
        own = weight.value;
      } else {
        own.value = weight.value, own.by_low = weight.by_low, own.by_high = weight.by_high;
      }
    }
  }
  SyncWarp();
  const Range whole = {tables.Pixels(box, 0).first, tables.Pixels(box, tables.bins - 1).end};
  if (!tables.bins_of_pixel) return whole;
  for (int32_t pixel = whole.first + Lane(); pixel < whole.end; pixel += kWarp) {
    Range bins = {0, 0};
    for (int32_t bin = 0; bin < tables.bins; ++bin) {
      bins.first += tables.Pixels(box, bin).end <= pixel;
      bins.end += tables.Pixels(box, bin).first <= pixel;
    }
    tables.Bins(box, pixel) = bins;
  }
  return whole;
}

JAX_OPS_DEVICE Box ReadBox(const Problem& p, int64_t box) {
  return p.format.Read(p.members[box / p.boxes][kRois] + box % p.boxes * p.format.columns);
}

// A warp fills one side of one box.
template <typename W>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    FillTables(const __grid_constant__ Problem p, const __grid_constant__ TablesOf<W> tables) {
  for (int64_t task = GridThread() / kWarp; task < 2 * tables.boxes;
       task += GridThreads() / kWarp) {
    const Box box = ReadBox(p, task / 2);
    const bool regular = box.kind == Box::kRegular, down = task % 2;
    const Edges edges = down ? box.y : box.x;
    const SideTables<W>& own = down ? tables.down : tables.across;
    const auto fill = [&](const auto& side) { return FillSide(side, own, task / 2); };
    const Range whole = regular ? p.WithSide(edges, own.bins, own.size, fill) : Range{0, 0};
    if (Lane() > 0) continue;
    Extent& extent = tables.extents[task / 2];
    (down ? extent.down : extent.across) = whole;
    (down ? extent.mirrored_down : extent.mirrored_across) = edges.mirrored;
    if (down) extent.kind = box.kind, extent.image = regular ? int32_t(box.image) : -1;
  }
}

// So many `spare` values of W follow the weights down the map.
template <typename W>
TablesOf<W> MakeTables(const Problem& p, Stream& stream, int64_t spare = 0) {
  const BoxFormat& format = p.format;
  const int64_t longest = std::max({format.images, p.height, p.width, format.bins_down,
                                    format.bins_across, p.channels, p.boxes});
  Require(longest < 1 << 30, "on CUDA, every axis must be shorter than 2^30");
  const int64_t boxes = p.members.size() * p.boxes;
  const auto side = [&](int64_t bins, int64_t size, int64_t extra) {
    SideTables<W> tables = {int32_t(bins), int32_t(size), nullptr, nullptr, nullptr};
    tables.pixels_of_bin = stream.Scratch<Range>(boxes * bins);
    if (std::is_floating_point_v<W>) tables.bins_of_pixel = stream.Scratch<Range>(boxes * size);
    tables.weights = stream.Scratch<W>(boxes * tables.WeightsInBox() + extra);
    return tables;
  };
  const TablesOf<W> tables = {boxes, stream.Scratch<Extent>(boxes),
                              side(format.bins_down, p.height, spare),
                              side(format.bins_across, p.width, 0)};
  Launch<FillTables<W>>(stream, GridFor(2 * boxes * kWarp), p, tables);
  return tables;
}

}  // namespace jax_ops::prroi
