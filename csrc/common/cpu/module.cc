#include "common/cpu/blocks.h"
#include "common/kernel_module.h"

JAX_OPS_DEFINE_MODULE(module) {
  jax_ops::DefineHandlers(module);
  module.def("release_idle_scratch", jax_ops::ReleaseIdleBlocks);
}
