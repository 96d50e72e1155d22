// The octree builder for Python. All its work runs without the GIL.
#include "octree/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "octree/builder.h"

namespace jax_ops::octree {
namespace {

namespace nb = nanobind;

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
// In the order of Level's members.
using LevelArrays = std::array<Array<int32_t>, 5>;

template <typename T>
std::span<T> SpanOf(const Array<T>& array) {
  return {array.data(), array.size()};
}

void Construct(Builder* self, const Array<const float>& points,
               const Array<const int32_t>& batch_id, int depth, int full_depth, int batch_size) {
  const nb::gil_scoped_release release;
  new (self) Builder(SpanOf(points), SpanOf(batch_id), depth, full_depth, batch_size);
}

void Fill(const Builder& self, const std::vector<LevelArrays>& levels) {
  const nb::gil_scoped_release release;
  Level parent;
  for (size_t depth = 0; depth < levels.size(); ++depth) {
    const LevelArrays& arrays = levels[depth];
    const Level level = {SpanOf(arrays[0]), SpanOf(arrays[1]), SpanOf(arrays[2]), SpanOf(arrays[3]),
                         SpanOf(arrays[4])};
    self.Fill(depth, level, depth ? &parent : nullptr);
    parent = level;
  }
}

void MeanOffsets(const Builder& self, const Array<float>& out) {
  const nb::gil_scoped_release release;
  self.MeanOffsets(SpanOf(out));
}

void MeanValues(const Builder& self, const Array<const float>& values, int64_t channels,
                bool normalise, const Array<float>& out) {
  const nb::gil_scoped_release release;
  self.MeanValues(SpanOf(values), channels, normalise, SpanOf(out));
}

}  // namespace

void Bind(nb::module_& module) {
  // A converted copy would be filled and dropped, or freed while the builder points into it.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::class_<Builder>(module, "OctreeBuilder")
      .def("__init__", Construct, exact("points"), exact("batch_id"), nb::arg("depth"),
           nb::arg("full_depth"), nb::arg("batch_size"), nb::keep_alive<1, 2>())
      .def("nodes", &Builder::Nodes)
      .def("nonempty_nodes", &Builder::NonemptyNodes)
      .def("fill", Fill, exact("levels"))
      .def("mean_offsets", MeanOffsets, exact("out"))
      .def("mean_values", MeanValues, exact("values"), nb::arg("channels"), nb::arg("normalise"),
           exact("out"));
}

}  // namespace jax_ops::octree
