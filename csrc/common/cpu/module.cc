#include "common/kernel_module.h"

JAX_OPS_DEFINE_MODULE(JAX_OPS_MODULE, module) { jax_ops::DefineHandlers(module); }
