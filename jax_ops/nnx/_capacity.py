"""Plans the capacities of a model's strided layers on voxel grids."""

from collections.abc import Iterable, Sequence
from typing import Any

from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._layers.voxels import SparseConv3d
from jax_ops.voxels import _capacity
from jax_ops.voxels._geometry import MOST_ROWS


def plan_capacity(
    model: nnx.Module, samples: Iterable[Sequence[Any]], *, headroom: float = 1.25
) -> dict[str, int]:
    """Sets the `capacity` of each `SparseConv3d` in a model, from some typical batches.

    It computes only the grids, and changes nothing else.

    Args:
        model: A module that can be called.
        samples: Its arguments for each batch, as tuples such as `voxelize` gives.
        headroom: Each capacity is the most rows of any sample, times this.

    Returns:
        The capacity of each layer that was called, by its path.

    Examples:
        >>> layer = jax_ops.nnx.SparseConv3d(1, 8, 3, 2, 1, rngs=nnx.Rngs(0))
        >>> sample = jnp.ones((1, 1)), jax_ops.voxels.Grid([[0, 1, 1, 1]], 8, 1)
        >>> _ = jax_ops.nnx.plan_capacity(layer, [sample])
        >>> layer.capacity
        10
    """
    if not isinstance(model, nnx.Module) or not callable(model):
        expected = "be an nnx.Module that can be called"
        Checks("plan_capacity").refuse("model", expected, type(model).__name__, TypeError)
    # In a copy, each layer's capacity is a number that tells its calls from the others'.
    copy = nnx.clone(model)
    marks = {path: MOST_ROWS - number for number, path in enumerate(_strided_layers(copy))}
    for path, layer in _strided_layers(copy).items():
        layer.capacity = marks[path]

    found = _capacity.needs_of(lambda *sample: nnx.clone(copy)(*sample), samples, marks.values())
    capacities = {}
    for path, mark in marks.items():
        if rows := [need.rows for needs in found for need in needs if need.capacity == mark]:
            capacities[path] = _capacity.with_headroom(max(rows), headroom)
    for path, layer in _strided_layers(model).items():
        layer.capacity = capacities.get(path, layer.capacity)
    return capacities


def _strided_layers(model: nnx.Module) -> dict[str, SparseConv3d]:
    modules = nnx.iter_modules(model)
    return {".".join(map(str, path)): own for path, own in modules if isinstance(own, SparseConv3d)}
