"""The tables as calls of their kernels, which only the CPU has. The arguments are not checked."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.xla_tricks import keep_whole
from jax_ops.voxels import _plain
from jax_ops.voxels._geometry import Geometry


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    geometry: Geometry
    inverse: bool = False  # For a table: whether its rows are the fine grid's.
    capacity: int = 0  # For downsampling.

    def attributes(self) -> dict[str, int | float]:
        return self.geometry.attributes() | {"inverse": self.inverse}


def _whole(array: jax.Array) -> jax.Array:
    """XLA miscompiles some sharded gathers, and a search needs all the rows in any case."""
    return keep_whole(array, range(array.ndim))


_neighbors = ffi.Kernel.on_the_cpu(
    "voxel_neighbors",
    twin=lambda source, target, options: (
        _plain.neighbors(source, target, options.geometry, options.inverse),
    ),
    results=lambda _, target, options: [
        ((target.shape[0], options.geometry.window.volume), np.int32)
    ],
)
_downsample = ffi.Kernel.on_the_cpu(
    "voxel_downsample",
    twin=lambda fine, options: _plain.downsample(fine, options.geometry, options.capacity),
    results=lambda _, options: [((options.capacity, 4), np.int32), ((), np.int32)],
)


@ffi.jit_op(keeps_sharding_of="no axes")
def neighbors(source: jax.Array, target: jax.Array, options: Options) -> jax.Array:
    return _whole(_neighbors(_whole(source), _whole(target), options=options)[0])


@ffi.jit_op(keeps_sharding_of="no axes", whole_results=1)
def downsample(fine: jax.Array, options: Options) -> Any:
    """The first `capacity` rows of the coarse grid, and how many it has in all."""
    coarse, count = _downsample(_whole(fine), options=options)
    return _whole(coarse), count
