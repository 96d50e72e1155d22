"""The kernels that PrRoI pooling and RoIAlign share, and their derivative."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, wide_dtype
from jax_ops._ops.prroi import plain
from jax_ops._ops.prroi.plain import Options


def _levels_by_size(rois: jax.Array, finest_scale: float, count: int) -> jax.Array:
    """By comparisons, so that a box with no area, or with NaN, has a level too."""
    edges = jax.lax.stop_gradient(rois)
    areas = (edges[..., -2] - edges[..., -4]) * (edges[..., -1] - edges[..., -3])
    levels = jnp.zeros_like(areas)
    for level in range(1, count):
        levels = jnp.where(areas >= ((2**level - 1e-6) * finest_scale) ** 2, level, levels)
    return levels


def run(maps: Sequence[AnyArray], rois: AnyArray, levels: Any, options: Options) -> jax.Array:
    return (_by_image if rois.ndim == 3 else _all_boxes)(*maps, rois, levels, options=options)


def _prroi_pool(*arguments: Any) -> jax.Array:
    *maps, rois, levels, options = arguments
    rois = rois.astype(np.promote_types(wide_dtype(maps[0].dtype), wide_dtype(rois.dtype)))
    # Every form becomes stacks of images, each with a list of boxes. A row of 4 is on image 0.
    if rois.shape[-1] == 4:
        maps = [jnp.expand_dims(x, -4) for x in maps]
    if options.finest_scale is not None:
        levels = _levels_by_size(rois, options.finest_scale, len(maps))
    if levels is not None:
        column = jnp.broadcast_to(levels.astype(rois.dtype), rois.shape[:-1])[..., None]
        margins = [(0, 0)] * (rois.ndim - 1) + [(6 - rois.shape[-1], 0)]
        is_level = jax.lax.broadcasted_iota(np.int32, (*rois.shape[:-1], 6), rois.ndim - 1) == 0
        rois = jnp.where(is_level, column, jnp.pad(rois, margins))
    shapes = tuple(x.shape for x in maps)
    options = dataclasses.replace(options, has_levels=levels is not None, map_shapes=shapes)
    return (plain.pool if options.implementation == "xla" else _native)(maps, rois, options)


# Only boxes that come with their image can be sharded as the images are.
_by_image = ffi.jit_op(keeps_sharding_of="the batch")(_prroi_pool)
_all_boxes = ffi.jit_op(keeps_sharding_of="no axes")(_prroi_pool)


# The kernels. Each map is an operand of its own.


def _twin_forward(*arguments: Any) -> tuple[jax.Array]:
    *maps, rois, options = arguments
    return (plain.pool(maps, rois, options),)


def _twin_backward(rois: jax.Array, dy: jax.Array, options: Options) -> tuple[jax.Array, ...]:
    maps = tuple(jnp.zeros_like(dy, shape=shape) for shape in options.map_shapes)
    return jax.vjp(lambda maps: plain.pool(maps, rois, options), maps)[1](dy)[0]


def _twin_box_backward(*arguments: Any) -> tuple[jax.Array]:
    *maps, rois, dy, options = arguments
    return jax.vjp(lambda rois: plain.pool(maps, rois, options), rois)[1](dy)


def _pooled_type(*arguments: Any) -> list[tuple[tuple[int, ...], Any]]:
    x, *_, rois, options = arguments
    if options.channels_first:
        return [((*rois.shape[:-1], x.shape[-3], *options.output_size), x.dtype)]
    return [((*rois.shape[:-1], *options.output_size, x.shape[-1]), x.dtype)]


def _box_gradient_type(*arguments: Any) -> list[tuple[tuple[int, ...], Any]]:
    *_, rois, _, _ = arguments
    return [(rois.shape, rois.dtype)]


def _map_gradient_types(*arguments: Any) -> list[tuple[tuple[int, ...], Any]]:
    *_, dy, options = arguments
    return [(shape, dy.dtype) for shape in options.map_shapes]


class _Kernels(NamedTuple):
    forward: ffi.Kernel
    both_backward: ffi.Kernel


def _declare(prefix: str) -> _Kernels:
    of_maps = ffi.Kernel(f"{prefix}_backward", twin=_twin_backward, results=_map_gradient_types)
    of_boxes = ffi.Kernel(
        f"{prefix}_box_backward", twin=_twin_box_backward, results=_box_gradient_type
    )

    def separately(*arguments: Any) -> tuple[jax.Array, ...]:
        *maps, rois, dy, options = arguments
        call = {"options": options, "split": rois.ndim - 2}
        return *of_maps(rois, dy, **call), *of_boxes(*maps, rois, dy, **call)

    # The CPU reads the cotangent once for both gradients, unless a program uses only one.
    of_both = ffi.Kernel.on_the_cpu(
        f"{prefix}_both_backward",
        twin=separately,
        results=lambda *each: [*_map_gradient_types(*each), *_box_gradient_type(*each)],
    )
    of_both.narrows_to((of_maps, np.s_[-2:], np.s_[:-1]), (of_boxes, np.s_[:], np.s_[-1:]))
    return _Kernels(
        ffi.Kernel(f"{prefix}_forward", twin=_twin_forward, results=_pooled_type), of_both
    )


_ONE_MAP, _PYRAMID, _ROI_ALIGN = map(_declare, ("prroi", "prroi_pyramid", "roi_align"))


def _kernels_for(options: Options) -> _Kernels:
    if options.sampling_ratio is not None:
        return _ROI_ALIGN
    return _PYRAMID if options.has_levels else _ONE_MAP


def _native_forward(
    maps: list[jax.Array], rois: jax.Array, options: Options
) -> tuple[jax.Array, Any]:
    (y,) = _kernels_for(options).forward(*maps, rois, options=options, split=rois.ndim - 2)
    return y, (maps, rois)


def _native_backward(
    options: Options, saved: Any, dy: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    (maps, rois), kernel = saved, _kernels_for(options).both_backward
    *dmaps, drois = kernel(*maps, rois, dy, options=options, split=rois.ndim - 2)
    return dmaps, drois


_native = ffi.differentiable(_native_forward, _native_backward)
