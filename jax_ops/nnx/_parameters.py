"""Creating and reading parameters."""

from collections.abc import Mapping

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_ops._layers.common import Initializer, Shapes


def add_parameters(
    module: nnx.Module,
    shapes: Shapes,
    initializers: Mapping[str, Initializer],
    dtype: DTypeLike,
    rngs: nnx.Rngs | None,
) -> None:
    """Constant initialisers need no `rngs`."""
    for name, shape in shapes.items():
        key = None if rngs is None else rngs.params()
        setattr(module, name, nnx.Param(initializers[name](key, shape, dtype)))


def read_parameters(module: nnx.Module) -> dict[str, jax.Array]:
    return {name: v[...] for name, v in vars(module).items() if isinstance(v, nnx.Param)}


class Parameters(nnx.Module):
    """One layer's parameters, inside a fused block."""
