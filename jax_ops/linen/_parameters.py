"""Declaring parameters."""

from typing import Any

import jax
from flax import linen as nn

from jax_ops._layers.common import Shapes


def declare(module: nn.Module, shapes: Shapes, owner: Any = None) -> dict[str, jax.Array]:
    """With the `*_init` and `param_dtype` of `owner`, or else of the module."""
    owner = module if owner is None else owner
    return {
        name: module.param(name, getattr(owner, f"{name}_init"), shape, owner.param_dtype)
        for name, shape in shapes.items()
    }


class Parameters(nn.Module):
    """One layer's parameters, inside a fused block."""

    @nn.compact
    def __call__(self, shapes: Shapes) -> dict[str, jax.Array]:
        return declare(self, shapes, owner=self.parent)
