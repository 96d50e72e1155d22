"""The calls of the pooling layers. Each protocol lists what it reads from an NNX or a Linen one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.typing import ArrayLike

from jax_ops._core.checks import Implementation
from jax_ops._ops.prroi.parsing import Layout

Op = Callable[..., jax.Array]


class _Config(Protocol):
    output_size: int | Sequence[int]
    aligned: bool
    layout: Layout
    implementation: Implementation


class PoolConfig(_Config, Protocol):
    spatial_scale: float


class PyramidConfig(_Config, Protocol):
    spatial_scales: Sequence[float]
    finest_scale: float


def _options(layer: _Config) -> dict[str, Any]:
    return {
        "aligned": layer.aligned,
        "layout": layer.layout,
        "implementation": layer.implementation,
    }


def pool(op: Op, layer: PoolConfig, x: ArrayLike, rois: ArrayLike, **own: Any) -> jax.Array:
    return op(x, rois, layer.output_size, layer.spatial_scale, **_options(layer), **own)


def pool_pyramid(
    op: Op, layer: PyramidConfig, maps: Sequence[ArrayLike], rois: ArrayLike, **own: Any
) -> jax.Array:
    own |= {"finest_scale": layer.finest_scale, **_options(layer)}
    return op(maps, rois, layer.output_size, layer.spatial_scales, **own)
