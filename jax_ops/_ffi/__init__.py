"""The call layer. An op declares its kernels here, and never mentions a platform or a mesh."""

from jax_ops._ffi.backends import export_checks
from jax_ops._ffi.kernel import Kernel, Options
from jax_ops._ffi.op import differentiable, jit_op, keep_whole

__all__ = ["Kernel", "Options", "differentiable", "export_checks", "jit_op", "keep_whole"]
