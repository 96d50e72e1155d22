// The geometry of a convolution between two voxel grids, checked. A grid's rows are (cloud, z, y,
// x). The kernels exist only for the CPU.
#pragma once

#include <array>

#include "common/batch.h"
#include "common/window.h"

namespace jax_ops::voxels {

using Row = std::array<int32_t, 4>;

// A window's inputs are the cells of the fine grid, and its outputs those of the coarse one.
struct Geometry {
  int64_t clouds;
  std::array<WindowSide, 3> sides;

  int64_t Extent(int axis, bool coarse) const {
    return coarse ? sides[axis].outputs : sides[axis].inputs;
  }

  // Any other row is padding.
  bool Holds(const Row& row, bool coarse) const {
    bool holds = uint64_t(row[0]) < uint64_t(clouds);
    for (int axis = 0; axis < 3; ++axis) {
      holds &= uint64_t(row[axis + 1]) < uint64_t(Extent(axis, coarse));
    }
    return holds;
  }
};

constexpr int64_t kNoCell = -1;

// The output whose tap reads this input.
inline int64_t OutputReading(const WindowSide& side, int64_t input, int64_t tap) {
  const int64_t distance = input - side.InputOf(0, tap);
  // A division would take longer than all the rest, and the usual strides need none.
  const int64_t output = side.stride <= 2 ? distance >> (side.stride - 1) : distance / side.stride;
  const int64_t is_absent =
      (output * side.stride != distance) | (uint64_t(output) >= uint64_t(side.outputs));
  return output | -is_absent;  // Without a branch, which could not be predicted.
}

inline int64_t InputReadBy(const WindowSide& side, int64_t output, int64_t tap) {
  const int64_t input = side.InputOf(output, tap);
  return side.Has(input) ? input : kNoCell;
}

inline Geometry ParseGeometry(const Attributes& attributes) {
  Geometry geometry = {attributes.Int("clouds"), {}};
  double fine = geometry.clouds, coarse = geometry.clouds;
  int axis = 0;
  for (const std::string name : {"z", "y", "x"}) {
    const int64_t inputs = attributes.Int("fine_" + name),
                  outputs = attributes.Int("coarse_" + name);
    Require(std::min(inputs, outputs) >= 0 && std::max(inputs, outputs) <= INT32_MAX,
            "a grid's extents must fit int32");
    geometry.sides[axis++] = ParseSide(attributes, name, inputs, outputs);
    fine *= inputs, coarse *= outputs;
  }
  Require(geometry.clouds >= 0 && std::max(fine, coarse) <= 0x1p62, "a grid has too many cells");
  return geometry;
}

inline const Tensor& OfRows(const Tensor& indices) {
  indices.OfType(DType::kInt32).OfShape({kAny, 4});
  Require(indices.shape[0] <= INT32_MAX, "a grid must have fewer than 2^31 rows");
  return indices;
}

inline std::span<Row> RowsOf(const Tensor& indices, int64_t offset) {
  return {reinterpret_cast<Row*>(indices.As<int32_t>() + offset), size_t(indices.shape[0])};
}

}  // namespace jax_ops::voxels
