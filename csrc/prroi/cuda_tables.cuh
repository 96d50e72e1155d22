// Each box's weights, worked out once in float64 by a kernel of its own.
#pragma once

#include "common/cuda/device.cuh"
#include "prroi/problem.h"

namespace jax_ops::prroi {

struct alignas(8) Range {
  int32_t first, end;
  JAX_OPS_DEVICE bool Meets(Range other) const { return first < other.end && other.first < end; }
};

struct Extent {
  Box::Kind kind;
  int32_t image;  // -1 unless the box is regular.
  Range down, across;
};

// One axis of every box.
template <typename A>
struct SideTables {
  int32_t bins, size;
  Range* pixels_of_bin;
  Range* bins_of_pixel;  // Only for the pixels that the box touches, and only if not null.
  Weight<A>* weights;

  // Neighbouring bins share at most two pixels, so each bin's weights, by pixel, can start two on.
  JAX_OPS_SHARED int64_t WeightsInBox() const { return size + int64_t{2} * bins; }
  JAX_OPS_DEVICE Weight<A>* Weights(int64_t box, int32_t bin) const {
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
template <typename A>
struct Tables {
  int64_t boxes;
  Extent* extents;
  SideTables<A> down, across;
};

// The whole warp calls this. Returns all the pixels that the box touches.
template <typename A>
JAX_OPS_DEVICE Range FillSide(const Side& side, const SideTables<A>& tables, int64_t box) {
  constexpr int kTeam = 4;  // Lanes for a bin, which seldom has many more pixels.
  for (int32_t bin = Lane() / kTeam; bin < tables.bins; bin += kWarp / kTeam) {
    const PixelRange pixels = side.Pixels(bin, tables.size);
    if (Lane() % kTeam == 0) tables.Pixels(box, bin) = {int32_t(pixels.first), int32_t(pixels.end)};
    for (int64_t pixel = pixels.first + Lane() % kTeam; pixel < pixels.end; pixel += kTeam) {
      const Weight<double> weight = side.At(bin, pixel);
      tables.Weights(box, bin)[pixel] = {A(weight.value), A(weight.by_low), A(weight.by_high)};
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
template <typename A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    FillTables(const __grid_constant__ Problem p, const __grid_constant__ Tables<A> tables) {
  for (int64_t task = GridThread() / kWarp; task < 2 * tables.boxes;
       task += GridThreads() / kWarp) {
    const Box box = ReadBox(p, task / 2);
    const bool regular = box.kind == Box::kRegular, down = task % 2;
    const Side side = down ? box.y : box.x;
    const Range whole =
        regular ? FillSide(side, down ? tables.down : tables.across, task / 2) : Range{0, 0};
    if (Lane() > 0) continue;
    Extent& extent = tables.extents[task / 2];
    (down ? extent.down : extent.across) = whole;
    if (down) extent.kind = box.kind, extent.image = regular ? int32_t(box.image) : -1;
  }
}

template <typename A>
Tables<A> MakeTables(const Problem& p, bool with_bins_of_pixel, Stream& stream) {
  const BoxFormat& format = p.format;
  const int64_t longest = std::max(
      {format.images, p.height, p.width, format.bins_down, format.bins_across, p.channels});
  Require(longest < 1 << 30, "on CUDA, every axis must be shorter than 2^30");
  const int64_t boxes = p.members.size() * p.boxes;
  const auto side = [&](int64_t bins, int64_t size) {
    SideTables<A> tables = {int32_t(bins), int32_t(size), nullptr, nullptr, nullptr};
    tables.pixels_of_bin = stream.Scratch<Range>(boxes * bins);
    if (with_bins_of_pixel) tables.bins_of_pixel = stream.Scratch<Range>(boxes * size);
    tables.weights = stream.Scratch<Weight<A>>(boxes * tables.WeightsInBox());
    return tables;
  };
  const Tables<A> tables = {boxes, stream.Scratch<Extent>(boxes), side(format.bins_down, p.height),
                            side(format.bins_across, p.width)};
  Launch(stream, FillTables<A>, GridFor(2 * boxes * kWarp), p, tables);
  return tables;
}

}  // namespace jax_ops::prroi
