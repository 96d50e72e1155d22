"""The call layer. An op declares its kernels here, and never mentions a platform or a mesh."""

from jax_ops._core.ffi.backends import export_checks
from jax_ops._core.ffi.kernel import Kernel, Options
from jax_ops._core.ffi.op import differentiable, jit_op
from jax_ops._core.ffi.sums import batched_together, batched_with, ordered_sum, repeat

__all__ = [
    "Kernel",
    "Options",
    "batched_together",
    "batched_with",
    "differentiable",
    "export_checks",
    "jit_op",
    "ordered_sum",
    "repeat",
]
