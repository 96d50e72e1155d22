// The Python face of a module of kernels.
#pragma once

#include <nanobind/nanobind.h>

#include "common/module_name.h"
#include "common/registry.h"
#include "xla/ffi/api/c_api.h"

namespace jax_ops {

namespace nb = nanobind;

inline void DefineHandlers(nb::module_& module) {
  static const std::vector<Target> targets = Targets();
  nb::dict handlers;
  for (const Target& target : targets) handlers[target.name] = nb::capsule(target.handler);
  module.attr("handlers") = handlers;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jax_ops
