// Defines the extension module that the build names in JAX_OPS_MODULE.
#pragma once

#include <nanobind/nanobind.h>

// The extra step expands the name before nanobind pastes it.
#define JAX_OPS_DEFINE_NAMED_MODULE(name, module) NB_MODULE(name, module)
#define JAX_OPS_DEFINE_MODULE(module) JAX_OPS_DEFINE_NAMED_MODULE(JAX_OPS_MODULE, module)
