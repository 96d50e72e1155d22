"""The calls of the pooling layers. Each protocol lists what it reads from an NNX or a Linen one."""

from collections.abc import Sequence
from typing import Protocol

import jax
from jax.typing import ArrayLike

import jax_ops
from jax_ops._core.checks import Implementation
from jax_ops._ops.prroi.op import Layout


class PoolConfig(Protocol):
    output_size: int | Sequence[int]
    spatial_scale: float
    aligned: bool
    layout: Layout
    implementation: Implementation


def pool(layer: PoolConfig, x: ArrayLike, rois: ArrayLike) -> jax.Array:
    return jax_ops.prroi_pool(
        x,
        rois,
        layer.output_size,
        layer.spatial_scale,
        layout=layer.layout,
        implementation=layer.implementation,
        aligned=layer.aligned,
    )


class PyramidConfig(Protocol):
    output_size: int | Sequence[int]
    spatial_scales: Sequence[float]
    finest_scale: float
    aligned: bool
    layout: Layout
    implementation: Implementation


def pool_pyramid(
    layer: PyramidConfig, maps: Sequence[ArrayLike], rois: ArrayLike, levels: ArrayLike | None
) -> jax.Array:
    return jax_ops.prroi_pool_pyramid(
        maps,
        rois,
        layer.output_size,
        layer.spatial_scales,
        finest_scale=layer.finest_scale,
        levels=levels,
        aligned=layer.aligned,
        layout=layer.layout,
        implementation=layer.implementation,
    )
