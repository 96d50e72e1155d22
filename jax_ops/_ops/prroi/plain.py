"""Precise RoI pooling and RoIAlign in plain JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, wide_dtype
from jax_ops._ops.prroi import weights


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    output_size: tuple[int, ...]
    spatial_scales: tuple[float, ...]  # One for each map.
    channels_first: bool
    aligned: bool
    sampling_ratio: int | None  # RoIAlign's, where 0 adapts to the bin. None for PrRoI.
    finest_scale: float | None = None  # If the boxes' sizes choose their levels.
    # Whether a row of boxes starts with a level. Only those kernels know of `aligned`.
    has_levels: bool = False
    map_shapes: tuple[tuple[int, ...], ...] = ()  # For the backward kernel, which gets no map.

    def attributes(self) -> dict[str, int | float]:
        layout = {"channels_first": self.channels_first}
        if not self.has_levels:
            return {"spatial_scale": self.spatial_scales[0], **layout}
        scales = {
            f"spatial_scale_{level}": scale for level, scale in enumerate(self.spatial_scales)
        }
        sampling = {} if self.sampling_ratio is None else {"sampling_ratio": self.sampling_ratio}
        return {"levels": len(scales), "aligned": self.aligned, **scales, **layout, **sampling}


_LONGEST_SUM = 2048  # A longer axis is summed in pieces.
_PIECE = 128


def _sum_over(letter: str, subscripts: str, *operands: jax.Array) -> jax.Array:
    """An einsum. It takes a very long axis in pieces, since a float32 sum of like terms drifts."""
    axes = [names.index(letter) for names in subscripts.partition("->")[0].split(",")]
    length = operands[0].shape[axes[0]]
    if length <= _LONGEST_SUM:
        return jnp.einsum(subscripts, *operands, precision="highest")
    count = -(-length // _PIECE)

    def in_pieces(array: jax.Array, axis: int) -> jax.Array:
        margins = [(0, (count * _PIECE - length) * (other == axis)) for other in range(array.ndim)]
        cut = (*array.shape[:axis], count, _PIECE, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, margins).reshape(cut), axis, 0)

    def add_piece(sums: Any, pieces: Any) -> tuple[Any, None]:
        """Kahan's summation, which carries what each addition has rounded away."""
        total, excess = sums
        term = jnp.einsum(subscripts, *pieces, precision="highest") - excess
        grown = total + term
        return (grown, jnp.where(jnp.isfinite(grown), (grown - total) - term, 0)), None

    pieces = list(map(in_pieces, operands, axes))
    zeros = jnp.zeros_like(jnp.einsum(subscripts, *(piece[0] for piece in pieces)))
    return jax.lax.scan(add_piece, (zeros, zeros), pieces)[0][0]


def _contract(
    x: jax.Array, image: jax.Array, down: jax.Array, across: jax.Array, axes: str
) -> jax.Array:
    """The weights may reach beyond this map. A box on none of its images gives zeros."""
    images, height, width = (x.shape[axes.index(axis)] for axis in "nhw")
    on_image = image[:, None] == np.arange(images, dtype=image.dtype)[None]
    down = jnp.where(on_image[:, None, :, None], down[:, :, None, :height], 0)
    x, across = x.astype(down.dtype), across[..., :width]
    out = "rcpq" if axes == "nchw" else "rpqc"
    if width <= max(height, _LONGEST_SUM):
        return _sum_over(
            "w", f"rqw,rpwc->{out}", across, _sum_over("h", f"rpnh,{axes}->rpwc", down, x)
        )
    # The long axis goes first, or the gradient of `down` would sum over it in one piece.
    return _sum_over(
        "h", f"rpnh,rqnhc->{out}", down, _sum_over("w", f"rqw,{axes}->rqnhc", across, x)
    )


def _weigh(
    low: jax.Array,
    high: jax.Array,
    bins: int,
    sizes: Sequence[int],
    level: jax.Array,
    options: Options,
) -> jax.Array:
    """Once for all levels, since this takes most of the time to compile."""
    if options.sampling_ratio is None:
        return weights.of_integrals(low, high, bins, max(sizes))
    length = high - low if options.aligned else jnp.where(high - low < 1, 1, high - low)
    own_sizes = _by_level(sizes, level)
    return weights.of_samples(low, length, bins, max(sizes), own_sizes, options.sampling_ratio)


def _by_level(values: Sequence[float], level: jax.Array) -> jax.Array:
    chosen = jnp.full_like(level, values[0])
    for number, value in enumerate(values[1:], 1):
        chosen = jnp.where(level == number, value, chosen)
    return chosen


def _has_bins(boxes: jax.Array, options: Options) -> jax.Array:
    """RoIAlign widens a box unless it is aligned, and a fixed number of samples needs no area."""
    if options.sampling_ratio or (options.sampling_ratio == 0 and not options.aligned):
        return jnp.ones_like(boxes[:, 0], bool)
    bins = np.array([options.output_size[::-1]], boxes.dtype)
    return ((boxes[:, 2:] - boxes[:, :2]) / bins > 0).all(1)


def pool(maps: Sequence[jax.Array], rois: jax.Array, options: Options) -> jax.Array:
    """Takes stacks of images, and rows of [[level,] image,] x1, y1, x2, y2; or a batch of both."""
    if rois.ndim == 3:
        return jax.vmap(lambda maps, boxes: pool(maps, boxes, options))(maps, rois)
    axes = "nchw" if options.channels_first else "nhwc"
    (images, *_), heights, widths = ([x.shape[axes.index(axis)] for x in maps] for axis in "nhw")
    name = "prroi_pool" if options.sampling_ratio is None else "roi_align"
    Checks(name).static("a stack of maps", (images, *heights, *widths))
    numbers = jnp.pad(jax.lax.stop_gradient(rois[:, :-4]), [(0, 0), (6 - rois.shape[1], 0)])
    level, image = jnp.trunc(numbers).T
    scaled = rois[:, -4:] * _by_level(options.spatial_scales, level)[:, None]
    if options.sampling_ratio == 0:  # The number of samples hangs on the last bit.
        scaled = weights.rounded_once(scaled)
    boxes = scaled - 0.5 * options.aligned
    spans = boxes if options.sampling_ratio is None else boxes[:, 2:] - boxes[:, :2]
    is_valid = (level < len(maps)) & (image < images) & jnp.isfinite(spans).all(1)
    is_padding = (level < 0) | (image < 0)
    invalid, regular = ~is_valid & ~is_padding, is_valid & ~is_padding & _has_bins(boxes, options)

    x1, y1, x2, y2 = jnp.where(regular[:, None], boxes, np.array([[0, 0, 1, 1]], boxes.dtype)).T
    wide = wide_dtype(maps[0].dtype)
    down = _weigh(y1, y2, options.output_size[0], heights, level, options).astype(wide)
    across = _weigh(x1, x2, options.output_size[1], widths, level, options).astype(wide)
    each_box = np.s_[:, None, None, None]
    # Through the coordinates, so that their gradients are NaN too.
    poison = jnp.where(invalid[:, None], boxes, 0).sum(1) * jnp.where(invalid, jnp.nan, 0)
    pooled = poison.astype(wide)[each_box]
    for number, x in enumerate(maps):
        is_here = regular & (level == number)
        pooled = jnp.where(is_here[each_box], _contract(x, image, down, across, axes), pooled)
    return pooled.astype(maps[0].dtype)
