#pragma once

#include <nanobind/nanobind.h>

namespace jax_ops::voxels {

void Bind(nanobind::module_& module);

}  // namespace jax_ops::voxels
