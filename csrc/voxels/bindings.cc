// Turns a cloud's points into voxels on the host, without the GIL.
#include "voxels/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "voxels/cell_map.h"

namespace jax_ops::voxels {
namespace {

namespace nb = nanobind;

template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Writes each voxel's z, y and x, and the mean of its first points, in the order in which the
// voxels first appear. Returns their number. The triples are in x, y and z. A point's cell is found
// in its own precision, as OpenPCDet does.
template <typename T>
int64_t Voxelize(const Matrix<const T>& points, std::array<T, 3> corner, std::array<T, 3> size,
                 std::array<int32_t, 3> extents, int64_t most_points, const Matrix<int32_t>& cells,
                 const Matrix<float>& means) {
  const size_t count = points.shape(0), channels = points.shape(1);
  if (channels < 3 || cells.shape(0) < count || cells.shape(1) != 3 || means.shape(0) < count ||
      means.shape(1) != channels) {
    throw std::invalid_argument("the results need a row for each point");
  }
  const nb::gil_scoped_release release;
  CellMap<int64_t> numbers;  // From 1, since 0 stands for a new voxel.
  std::vector<int64_t> taken;
  std::vector<double> sums;
  for (size_t index = 0; index < count; ++index) {
    const T* point = points.data() + index * channels;
    int32_t place[3];
    int64_t cell = 0;
    bool is_inside = true;
    for (int axis = 2; axis >= 0; --axis) {
      const double along = std::floor((point[axis] - corner[axis]) / size[axis]);
      is_inside &= along >= 0 && along < extents[axis];  // A NaN is outside.
      place[2 - axis] = is_inside ? int32_t(along) : 0;
      cell = cell * extents[axis] + place[2 - axis];
    }
    if (!is_inside) continue;
    int64_t& number = numbers[cell];
    if (number == 0) {
      std::copy_n(place, 3, cells.data() + 3 * taken.size());
      taken.push_back(0);
      sums.resize(sums.size() + channels);
      number = taken.size();
    }
    if (taken[number - 1] == most_points) continue;
    ++taken[number - 1];
    for (size_t c = 0; c < channels; ++c) sums[(number - 1) * channels + c] += point[c];
  }
  for (size_t at = 0; at < sums.size(); ++at) means.data()[at] = sums[at] / taken[at / channels];
  return taken.size();
}

template <typename T>
void BindFor(nb::module_& module) {
  // A converted copy would be filled and dropped.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("voxelize", Voxelize<T>, exact("points"), nb::arg("corner"), nb::arg("size"),
             nb::arg("extents"), nb::arg("most_points"), exact("cells"), exact("means"));
}

}  // namespace

void Bind(nb::module_& module) {
  BindFor<float>(module);
  BindFor<double>(module);
}

}  // namespace jax_ops::voxels
