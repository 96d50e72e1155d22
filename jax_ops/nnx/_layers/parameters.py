"""Creating and reading parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_ops._core.checks import Checks
from jax_ops._flax.common import Initializer, Shapes

Metadata = Mapping[str, Any] | None


def add_parameters(
    module: nnx.Module,
    shapes: Shapes,
    initializers: Mapping[str, Initializer],
    metadata: Mapping[str, Metadata],
    dtype: DTypeLike,
    rngs: nnx.Rngs | None,
) -> None:
    """Adds a parameter for each shape. Constant initialisers need no `rngs`."""
    for name, shape in shapes.items():
        try:
            value = initializers[name](None if rngs is None else rngs.params(), shape, dtype)
        except TypeError:
            if rngs is not None:
                raise
            Checks(type(module).__name__).refuse("rngs", f"be given for a random {name}_init", None)
        setattr(module, name, nnx.Param(value, **(metadata[name] or {})))


def read_parameters(module: nnx.Module) -> dict[str, jax.Array]:
    return {name: v[...] for name, v in vars(module).items() if isinstance(v, nnx.Param)}


def assign(variable: nnx.Variable[jax.Array], value: jax.Array | np.ndarray) -> None:
    """Keeps the sharding."""
    variable.set_value(jax.device_put(value, placement_of(variable.get_value())))


def placement_of(array: Any) -> Any:
    """Its sharding, or None if it was never placed.

    A module from `nnx.eval_shape` has only shapes, and perhaps shardings on the current mesh.
    """
    sharding: Any = getattr(array, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        is_current = not mesh.empty and mesh == jax.sharding.get_abstract_mesh()
        return jax.NamedSharding(jax.sharding.get_mesh(), sharding.spec) if is_current else None
    return sharding if mesh is not None or getattr(array, "committed", False) else None


def children_of(node: Any) -> dict[str, Any]:
    """What a module or a container holds, by the names that a path gives them."""
    if isinstance(node, list | tuple | nnx.List):
        return {str(index): child for index, child in enumerate(node)}
    children = node if isinstance(node, dict | nnx.Dict) else getattr(node, "__dict__", {})
    return {str(name): child for name, child in children.items()}


class Parameters(nnx.Module):
    """One layer's parameters, inside a fused block."""

    bias: nnx.Param[jax.Array] | None

    def read(self) -> dict[str, jax.Array]:
        return read_parameters(self)

    @property
    def input_hook(self) -> Callable[[jax.Array], jax.Array] | None:
        """What the block first does to this layer's input. With any such hook, it runs unfused."""
        return None
