"""Flax's wrappers that rewrite a layer's kernel in each call."""

import jax.numpy as jnp
from flax import nnx

from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.paths import Model

_WRAPPERS = nnx.WeightNorm | nnx.SpectralNorm


class _Idle(nnx.Module):
    def __call__(self, x: object) -> None:
        """Lets a wrapper do its own part of a call."""


def with_kernels_as_used(model: Model) -> Model:
    """The model, or a copy whose kernels are those that its next call in evaluation would use."""
    if not paths.modules(model, _WRAPPERS):
        return model
    copy = nnx.clone(model)
    copy.eval()
    # Modules come after those within them, and the outer of two wrappers acts first.
    for wrapper in reversed(paths.modules(copy, _WRAPPERS).values()):
        inner, own_class = wrapper.layer_instance, type(wrapper.layer_instance)
        paths.change_class(inner, _Idle)
        wrapper(jnp.zeros(()))
        paths.change_class(inner, own_class)
    return copy
