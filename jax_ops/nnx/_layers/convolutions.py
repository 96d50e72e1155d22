"""Gives Flax's own convolution layers the native kernels."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_ops._fuse import api

_USUAL_HOOKS = {
    "conv_general_dilated": jax.lax.conv_general_dilated,
    "promote_dtype": promote_dtype,
}


def natively(layer: Any, call: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`call` is that of the float layer which does a quantised layer's work."""
    if not isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return call
    # The pass would hand tracers to a user's hook, even outside `jit`.
    has_hooks = any(getattr(layer, name, hook) is not hook for name, hook in _USUAL_HOOKS.items())
    return call if has_hooks or getattr(layer, "implementation", "") == "xla" else api.fuse(call)
