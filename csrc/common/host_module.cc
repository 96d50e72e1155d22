// Host code that runs on any processor and needs no backend.
#include <nanobind/nanobind.h>

#include "common/instruction_sets.h"
#include "common/module_name.h"
#include "common/refusal.h"
#include "octree/bindings.h"
#include "voxels/bindings.h"
#include "xla/ffi/api/c_api.h"

namespace nb = nanobind;

namespace {

nb::list InstructionSets() {
  nb::list sets;
  for (const char* name : jax_ops::InstructionSets()) sets.append(name);
  return sets;
}

int probed_major, probed_minor;

// XLA calls a handler once as it is registered, to ask for its version. This one does nothing else.
XLA_FFI_Error* StateVersion(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* metadata =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, probed_major, probed_minor};
  }
  return nullptr;
}

// A handler that claims this version of the FFI, until the next call of this function.
nb::capsule VersionProbe(int major, int minor) {
  probed_major = major;
  probed_minor = minor;
  return nb::capsule(reinterpret_cast<void*>(StateVersion));
}

}  // namespace

JAX_OPS_DEFINE_MODULE(module) {
  module.def("instruction_sets", InstructionSets);
  module.def("version_probe", VersionProbe);
  module.attr("refusal") = nb::capsule(jax_ops::RefusalHandler());
  jax_ops::octree::Bind(module);
  jax_ops::voxels::Bind(module);
}
