#include "common/kernel_module.h"

JAX_OPS_DEFINE_MODULE(module) { jax_ops::DefineHandlers(module); }
