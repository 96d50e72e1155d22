// A grid's rows by their cells. They lie in bricks of 4x4x4 cells, and only the bricks are hashed,
// so a window takes a few searches, and the rest are plain loads.
#pragma once

#include "common/cpu/scratch.h"
#include "voxels/cell_map.h"
#include "voxels/problem.h"

namespace jax_ops::voxels {

// Each cell has its row, or -1. Of a cell's several rows it has the first.
class Bricks {
 public:
  static constexpr int kSideBits = 2, kSide = 1 << kSideBits, kCells = kSide * kSide * kSide;

  Bricks(const Geometry& geometry, bool coarse, std::span<const Row> rows)
      : starts_(rows.size() / 8) {
    int64_t stride = 1;
    for (int axis = 3; axis >= 0; --axis) {
      strides_[axis] = stride;
      if (axis > 0) stride *= CeilDiv(geometry.Extent(axis - 1, coarse), kSide);
    }
    const Scratch<int64_t> places(rows.size());
    int64_t size = kCells;
    for (size_t index = 0; index < rows.size(); ++index) {
      const Row& row = rows[index];
      places[index] = kNoCell;
      if (!geometry.Holds(row, coarse)) continue;
      int64_t brick = OfCloud(row[0]), within = 0;
      for (int axis = 0; axis < 3; ++axis) {
        brick += Along(axis, row[axis + 1]);
        within += Within(axis, row[axis + 1]);
      }
      int64_t& start = starts_[brick];
      const int64_t is_new = start == 0;
      start += is_new * size;
      size += is_new * kCells;
      places[index] = start + within;
    }
    std::fill_n(cells_.Reserve(size), size, -1);
    for (int64_t index = std::ssize(rows) - 1; index >= 0; --index) {
      if (places[index] != kNoCell) cells_[places[index]] = index;
    }
  }

  // A brick's number is the sum of these, and a cell's place in it the sum of Within.
  int64_t OfCloud(int64_t cloud) const { return cloud * strides_[0]; }
  int64_t Along(int axis, int64_t cell) const { return (cell >> kSideBits) * strides_[axis + 1]; }
  static int Within(int axis, int64_t cell) {
    return (cell & (kSide - 1)) << kSideBits * (2 - axis);
  }

  const int32_t* Find(int64_t brick) const { return &cells_[starts_.Find(brick)]; }
  const int32_t* Empty() const { return cells_.data(); }

 private:
  int64_t strides_[4];
  CellMap<int64_t> starts_;
  Scratch<int32_t> cells_;  // The first brick is empty, and stands for all that are not there.
};

}  // namespace jax_ops::voxels
