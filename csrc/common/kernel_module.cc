// The Python face of a module of kernels. The build names it in JAX_OPS_MODULE.
#include <nanobind/nanobind.h>

#include "common/registry.h"
#include "xla/ffi/api/c_api.h"

namespace nb = nanobind;

// The extra step expands the name before nanobind pastes it.
#define JAX_OPS_DEFINE_MODULE(name, module) NB_MODULE(name, module)

JAX_OPS_DEFINE_MODULE(JAX_OPS_MODULE, module) {
  static const std::vector<jax_ops::Target> targets = jax_ops::Targets();
  nb::dict handlers;
  for (const jax_ops::Target& target : targets) {
    handlers[target.name] = nb::capsule(target.handler);
  }
  module.attr("handlers") = handlers;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}
