"""Declaring parameters."""

from typing import Any

import jax
from flax import linen as nn
from jax.typing import DTypeLike

from jax_ops._flax.common import Initializer, Shapes


def declare(module: Any, shapes: Shapes) -> dict[str, jax.Array]:
    """With the module's `*_init` and `param_dtype`."""
    return {
        name: module.param(name, getattr(module, f"{name}_init"), shape, module.param_dtype)
        for name, shape in shapes.items()
    }


class Parameters(nn.Module):
    """One layer's parameters, inside a fused block."""

    kernel_init: Initializer
    scale_init: Initializer
    bias_init: Initializer
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self, shapes: Shapes) -> dict[str, jax.Array]:
        return declare(self, shapes)
