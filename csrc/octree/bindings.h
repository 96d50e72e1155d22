#pragma once

#include <nanobind/nanobind.h>

namespace jax_ops::octree {

// Adds the class OctreeBuilder to a module.
void Bind(nanobind::module_& module);

}  // namespace jax_ops::octree
