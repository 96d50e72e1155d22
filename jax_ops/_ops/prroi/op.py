"""Precise RoI pooling (Jiang et al., 2018): exact means of the bilinear map over bins."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import (
    AnyArray,
    ArrayOrList,
    Checks,
    Implementation,
    is_sequence,
    wide_dtype,
)
from jax_ops._ops.prroi import plain
from jax_ops._ops.prroi.plain import Options

Layout = Literal["NHWC", "NCHW"]


def prroi_pool(
    x: ArrayLike,
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
    aligned: bool = False,
) -> jax.Array:
    """Averages a feature map over the bins of each box. Differentiable in the map and the boxes.

    Args:
        x: `(N, H, W, C)` images, or one `(H, W, C)` image.
        rois: `(R, 5)` rows of image index, x1, y1, x2, y2; or `(N, R, 4)` boxes for each image;
            or, for one image, `(R, 4)`. A negative index or a box with no area gives zeros. An
            index of N or more, or an entry that is not finite, gives NaN.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scale: A static factor from the boxes' units to pixels. Pixel (i, j) is at y = i,
            x = j, and the map is zero outside the image.
        layout: "NHWC" or "NCHW", for `x` and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        aligned: Whether to subtract 0.5 from the scaled coordinates, as RoIAlign does in
            torchvision and mmcv. Pixel (i, j) then covers the square from (i, j) to (i + 1, j + 1).

    Returns:
        `(*rois.shape[:-1], ph, pw, C)`, or `(*rois.shape[:-1], C, ph, pw)`, in the dtype of `x`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[None, :, None], (8, 8, 1))  # The value is x.
        >>> jax_ops.prroi_pool(ramp, [[1, 1, 5, 3]], output_size=(1, 2)).ravel().tolist()
        [2.0, 4.0]
    """
    check = Checks("prroi_pool")
    x, rois = check.floats("x", x), check.reals("rois", rois)
    spatial_scales = (check.positive("spatial_scale", spatial_scale),)
    options = _parse(
        check, "x", x, rois, output_size, spatial_scales, aligned, layout, implementation
    )
    # One map is a pyramid whose boxes are all on level 0.
    levels = np.zeros((), np.float32) if options.aligned else None
    return _run([x], rois, levels, options)


def prroi_pool_pyramid(
    maps: Sequence[ArrayLike],
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    *,
    finest_scale: float = 56,
    levels: ArrayOrList | None = None,
    aligned: bool = False,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
) -> jax.Array:
    """Pools each box from one map of a feature pyramid. Differentiable in the maps and the boxes.

    Args:
        maps: A list of feature maps, finest first, each like `prroi_pool`'s `x`. They have the
            same images, channels and dtype.
        rois: In any of `prroi_pool`'s forms.
        output_size: Bins down and across: an int, or `(ph, pw)`.
        spatial_scales: For each map, a static factor from the boxes' units to its pixels.
        finest_scale: A box's level is `floor(log2(sqrt(area) / finest_scale + 1e-6))`, clipped to
            the maps, as in mmdetection. So a box with a side below twice this goes to `maps[0]`.
        levels: Integers of shape `rois.shape[:-1]` that choose the maps instead. A negative one
            gives zeros, and one past the last map NaN.
        aligned: Whether to subtract 0.5 from the scaled coordinates.
        layout: "NHWC" or "NCHW", for the maps and the result.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        What `prroi_pool` gives for each box on its map, in the order of `rois`.

    Examples:
        >>> maps = [jnp.full((64, 64, 1), 1.0), jnp.full((32, 32, 1), 2.0)]
        >>> boxes = [[8, 8, 200, 200], [8, 8, 72, 72]]
        >>> jax_ops.prroi_pool_pyramid(maps, boxes, 1, (1 / 4, 1 / 8)).ravel().round(3).tolist()
        [2.0, 1.0]
    """
    check = Checks("prroi_pool_pyramid")
    if not isinstance(maps, Sequence):
        check.refuse("maps", "be a list or tuple of arrays", type(maps).__name__, TypeError)
    if not maps:
        check.refuse("maps", "hold at least one map", repr(maps))
    arrays = [check.floats(f"maps[{level}]", x) for level, x in enumerate(maps)]
    rois, scales = check.reals("rois", rois), parse_scales(check, spatial_scales)
    if len(scales) != len(maps):
        check.refuse("spatial_scales", f"have one entry for each of {len(maps)} maps", scales)
    options = _parse(
        check, "maps[0]", arrays[0], rois, output_size, scales, aligned, layout, implementation
    )
    _check_alike(check, arrays, layout)
    finest_scale = check.positive("finest_scale", finest_scale)
    if levels is None:
        return _run(arrays, rois, None, dataclasses.replace(options, finest_scale=finest_scale))
    levels = check.array("levels", levels)
    if levels.size and not jnp.issubdtype(levels.dtype, jnp.integer):
        check.refuse("levels", "have an integer dtype", levels.dtype, TypeError)
    check.shape("levels", levels, *rois.shape[:-1], why=f"for rois {rois.shape}")
    return _run(arrays, rois, levels.astype(np.float32), options)


def parse_scales(check: Checks, spatial_scales: Any) -> tuple[float, ...]:
    if not is_sequence(spatial_scales):
        check.refuse("spatial_scales", "be a sequence of numbers", repr(spatial_scales), TypeError)
    return tuple(check.positive("spatial_scales", scale) for scale in spatial_scales)


def _parse(
    check: Checks,
    name: str,
    x: AnyArray,
    rois: AnyArray,
    output_size: Any,
    spatial_scales: tuple[float, ...],
    aligned: bool,
    layout: Layout,
    implementation: Implementation,
) -> Options:
    """`name` is what the caller calls `x`."""
    layout = check.choice("layout", layout, get_args(Layout))
    if x.ndim not in (3, 4):
        check.refuse(name, f"have the axes {layout}, or {layout[1:]} for one image", x.shape)
    if x.ndim == 3:
        check.shape("rois", rois, "R", 4, why=f"for the one image {name} {x.shape}")
    elif rois.ndim == 2 and rois.shape[1] == 5:
        if rois.dtype in (jnp.bfloat16, jnp.float16):
            expected = "be float32 or wider when it holds image indices"
            check.refuse("rois", expected, rois.dtype, TypeError)
    else:
        why = f"or (R, 5) for the images {name} {x.shape}"
        check.shape("rois", rois, x.shape[0], "R", 4, why=why)
    options = Options(
        check.implementation(implementation),
        check.integers("output_size", output_size, 2, 1),
        spatial_scales,
        layout == "NCHW",
        check.flag("aligned", aligned),
    )
    channels = x.shape[-3 if options.channels_first else -1]
    check.addressable("the result", (*rois.shape[:-1], *options.output_size, channels), x.dtype)
    return options


def _check_alike(check: Checks, maps: Sequence[AnyArray], layout: str) -> None:
    finest = maps[0]
    axes = layout[-finest.ndim :]
    shape = [axis if axis in "HW" else n for axis, n in zip(axes, finest.shape, strict=True)]
    for level, x in enumerate(maps):
        check.shape(f"maps[{level}]", x, *shape, why=f"like maps[0] {finest.shape}")
        if x.dtype != finest.dtype:
            expected = f"have the dtype of maps[0], {finest.dtype}"
            check.refuse(f"maps[{level}]", expected, x.dtype, TypeError)


def _levels_by_size(rois: jax.Array, finest_scale: float, count: int) -> jax.Array:
    """By comparisons, so that a box with no area, or with NaN, has a level too."""
    edges = jax.lax.stop_gradient(rois)
    areas = (edges[..., -2] - edges[..., -4]) * (edges[..., -1] - edges[..., -3])
    levels = jnp.zeros_like(areas)
    for level in range(1, count):
        levels = jnp.where(areas >= ((2**level - 1e-6) * finest_scale) ** 2, level, levels)
    return levels


def _run(maps: Sequence[AnyArray], rois: AnyArray, levels: Any, options: Options) -> jax.Array:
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


# The kernels: separate calls, so that XLA drops a gradient that nobody uses.
# Each map is an operand of its own.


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


class _Kernels(NamedTuple):
    forward: ffi.Kernel
    backward: ffi.Kernel
    box_backward: ffi.Kernel


def _declare(prefix: str) -> _Kernels:
    return _Kernels(
        ffi.Kernel(f"{prefix}_forward", twin=_twin_forward, results=_pooled_type),
        ffi.Kernel(
            f"{prefix}_backward",
            twin=_twin_backward,
            results=lambda rois, dy, options: [(shape, dy.dtype) for shape in options.map_shapes],
        ),
        ffi.Kernel(f"{prefix}_box_backward", twin=_twin_box_backward, results=_box_gradient_type),
    )


# By whether the boxes have levels.
_KERNELS = {False: _declare("prroi"), True: _declare("prroi_pyramid")}


def _native_forward(
    maps: list[jax.Array], rois: jax.Array, options: Options
) -> tuple[jax.Array, Any]:
    kernels = _KERNELS[options.has_levels]
    return kernels.forward(*maps, rois, options=options, split=rois.ndim - 2)[0], (maps, rois)


def _native_backward(
    options: Options, saved: Any, dy: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    (maps, rois), kernels = saved, _KERNELS[options.has_levels]
    dmaps = kernels.backward(rois, dy, options=options, split=rois.ndim - 2)
    (drois,) = kernels.box_backward(*maps, rois, dy, options=options, split=rois.ndim - 2)
    return list(dmaps), drois


_native = ffi.differentiable(_native_forward, _native_backward)
