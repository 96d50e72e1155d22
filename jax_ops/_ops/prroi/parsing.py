"""The arguments that PrRoI pooling and RoIAlign share. A `sampling_ratio` of None means PrRoI."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import AnyArray, Checks, is_sequence
from jax_ops._ops.prroi import kernels
from jax_ops._ops.prroi.plain import Options

Layout = Literal["NHWC", "NCHW"]


def from_one_map(check: Checks, x: Any, rois: Any, spatial_scale: Any, **chosen: Any) -> jax.Array:
    x, rois = check.floats("x", x), check.reals("rois", rois)
    spatial_scales = (check.positive("spatial_scale", spatial_scale),)
    options = _parse(check, "x", x, rois, spatial_scales, **chosen)
    # One map is a pyramid whose boxes are all on level 0.
    needs_levels = options.aligned or options.sampling_ratio is not None
    return kernels.run([x], rois, np.zeros((), np.float32) if needs_levels else None, options)


def from_pyramid(
    check: Checks,
    maps: Any,
    rois: Any,
    spatial_scales: Any,
    finest_scale: Any,
    levels: Any,
    **chosen: Any,
) -> jax.Array:
    if not isinstance(maps, Sequence):
        check.refuse("maps", "be a list or tuple of arrays", type(maps).__name__, TypeError)
    if not maps:
        check.refuse("maps", "hold at least one map", repr(maps))
    arrays = [check.floats(f"maps[{level}]", x) for level, x in enumerate(maps)]
    rois, scales = check.reals("rois", rois), parse_scales(check, spatial_scales)
    if len(scales) != len(maps):
        check.refuse("spatial_scales", f"have one entry for each of {len(maps)} maps", scales)
    options = _parse(check, "maps[0]", arrays[0], rois, scales, **chosen)
    _check_alike(check, arrays, chosen["layout"])
    finest_scale = check.positive("finest_scale", finest_scale)
    if levels is None:
        return kernels.run(
            arrays, rois, None, dataclasses.replace(options, finest_scale=finest_scale)
        )
    levels = check.array("levels", levels)
    if levels.size and not jnp.issubdtype(levels.dtype, jnp.integer):
        check.refuse("levels", "have an integer dtype", levels.dtype, TypeError)
    check.shape("levels", levels, *rois.shape[:-1], why=f"for rois {rois.shape}")
    return kernels.run(arrays, rois, levels.astype(np.float32), options)


def parse_scales(check: Checks, spatial_scales: Any) -> tuple[float, ...]:
    if not is_sequence(spatial_scales):
        check.refuse("spatial_scales", "be a sequence of numbers", repr(spatial_scales), TypeError)
    return tuple(check.positive("spatial_scales", scale) for scale in spatial_scales)


def _parse(
    check: Checks,
    name: str,
    x: AnyArray,
    rois: AnyArray,
    spatial_scales: tuple[float, ...],
    *,
    output_size: Any,
    aligned: bool,
    layout: Layout,
    implementation: Any,
    sampling_ratio: int | None = None,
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
        sampling_ratio,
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
