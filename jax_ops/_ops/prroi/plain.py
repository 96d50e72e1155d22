"""Precise RoI pooling in plain JAX. csrc/prroi/geometry.h has the same formulas."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, wide_dtype
from jax_ops._core.xla_tricks import straight_through


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    output_size: tuple[int, ...]
    spatial_scales: tuple[float, ...]  # One for each map.
    channels_first: bool
    aligned: bool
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
        return {"levels": len(scales), "aligned": self.aligned, **scales, **layout}


_LONGEST_SUM = 2048  # A longer axis is summed in pieces.
_PIECE = 128


def _weights_and_slopes(
    low: jax.Array, high: jax.Array, bins: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each pixel's weight in each bin, and its derivatives by both edges; each (R, bins, size)."""
    low, high = low[:, None, None], high[:, None, None]
    places = np.linspace(0, 1, bins + 1, dtype=low.dtype)[None, :, None]
    pixels = np.arange(-1, size + 1, dtype=low.dtype)[None, None, :]
    # Relative to each pixel. Going by way of a nearby one keeps a tiny box's digits.
    anchor = jnp.round(jnp.clip(low, 0, size))
    from_anchor = (low - anchor) * (1 - places) + (high - anchor) * places
    edges = from_anchor - (pixels - anchor)
    starts, stops, width = edges[:, :-1], edges[:, 1:], (high - low) / bins

    # The part of each bin between two neighbouring pixels, where the map is linear.
    start = starts[..., :-1]
    length = jnp.clip(jnp.minimum(stops[..., :-1], -starts[..., 1:]), 0, jnp.minimum(width, 1))
    # For second derivatives each edge moves in one cell only, even if it lies on a pixel.
    moving = jnp.where(jnp.floor(from_anchor) == pixels - anchor, edges, 0)[..., :-1]
    length = straight_through(length, slope_of=moving[:, 1:] - moving[:, :-1])
    share = length / width
    centre = straight_through(jnp.clip(start, 0, 1), slope_of=moving[:, :-1]) + length / 2
    weights = (share * centre)[..., :-1] + (share * (1 - centre))[..., 1:]

    # Moving an edge moves each point of the box in proportion, along the map's slope there.
    within_bin = jnp.minimum(jnp.maximum(-start, 0) + length / 2, width)
    within_bin = straight_through(within_bin, slope_of=moving[:, :-1] - start + length / 2) / width
    place = places[:, :-1] + within_bin / bins
    narrow = [-jnp.diff(share * moved) for moved in (1 - place, place)]
    # Leibniz's rule cancels in narrow bins, as the form above does in wide ones.
    tent = jnp.maximum(1 - jnp.abs(edges[..., 1:-1]), 0)
    tent = straight_through(tent, slope_of=-jnp.diff(moving))
    by_start, by_stop = (weights - tent[:, :-1]) / width, (tent[:, 1:] - weights) / width
    wide = [by_start * moved[:, :-1] + by_stop * moved[:, 1:] for moved in (1 - places, places)]
    return (
        weights,
        jnp.where(width < 1, narrow[0], wide[0]),
        jnp.where(width < 1, narrow[1], wide[1]),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _weights(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    return _weights_and_slopes(low, high, bins, size)[0]


@_weights.defjvp
def _weights_jvp(bins: int, size: int, edges: Any, moves: Any) -> tuple[jax.Array, jax.Array]:
    low, high = edges
    _, by_low, by_high = _weights_and_slopes(low, high, bins, size)
    change = by_low * moves[0][:, None, None] + by_high * moves[1][:, None, None]
    return _weights(low, high, bins, size), change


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


def _pool_one_map(
    x: jax.Array, rois: jax.Array, spatial_scale: float, options: Options
) -> jax.Array:
    axes = "nchw" if options.channels_first else "nhwc"
    images, height, width = (x.shape[axes.index(axis)] for axis in "nhw")
    Checks("prroi_pool").static("a stack of maps", (images, height, width))
    index = jnp.trunc(rois[:, 0]) if rois.shape[1] == 5 else jnp.zeros_like(rois[:, 0])
    boxes = rois[:, -4:] * spatial_scale - 0.5 * options.aligned
    valid = (index < images) & jnp.isfinite(boxes).all(1)
    invalid = ~valid & ~(index < 0)
    bins = np.array([options.output_size[::-1]], boxes.dtype)
    has_area = ((boxes[:, 2:] - boxes[:, :2]) / bins > 0).all(1)
    regular = valid & (index >= 0) & has_area

    x1, y1, x2, y2 = jnp.where(regular[:, None], boxes, np.array([[0, 0, 1, 1]], boxes.dtype)).T
    wide = wide_dtype(x.dtype)
    down = _weights(y1, y2, options.output_size[0], height).astype(wide)
    across = _weights(x1, x2, options.output_size[1], width).astype(wide)
    on_image = index[:, None] == np.arange(images, dtype=index.dtype)[None]
    down = jnp.where(on_image[:, None, :, None], down[:, :, None, :], 0)
    out = "rcpq" if options.channels_first else "rpqc"
    if width <= max(height, _LONGEST_SUM):
        rows = _sum_over("h", f"rpnh,{axes}->rpwc", down, x.astype(wide))
        pooled = _sum_over("w", f"rqw,rpwc->{out}", across, rows)
    else:  # The long axis goes first, or the gradient of `down` would sum over it in one piece.
        columns = _sum_over("w", f"rqw,{axes}->rqnhc", across, x.astype(wide))
        pooled = _sum_over("h", f"rpnh,rqnhc->{out}", down, columns)

    # Through the coordinates, so that their gradients are NaN too.
    poison = jnp.where(invalid[:, None], boxes, 0).sum(1) * jnp.where(invalid, jnp.nan, 0)
    each_box = np.s_[:, None, None, None]
    return jnp.where(regular[each_box], pooled, poison.astype(wide)[each_box]).astype(x.dtype)


def pool(maps: Sequence[jax.Array], rois: jax.Array, options: Options) -> jax.Array:
    """Takes stacks of images, and rows of [[level,] image,] x1, y1, x2, y2; or a batch of both."""
    if rois.ndim == 3:
        return jax.vmap(lambda maps, boxes: pool(maps, boxes, options))(maps, rois)
    if not options.has_levels:
        return _pool_one_map(maps[0], rois, options.spatial_scales[0], options)
    levels, images = jnp.trunc(rois[:, 0]), rois[:, 1]
    # A box above the top level is invalid, like one past the last image.
    images = jnp.where((levels < len(maps)) | (images <= -1), images, maps[0].shape[0])
    levels = jnp.minimum(levels, len(maps) - 1)
    parts = []
    for level, (x, spatial_scale) in enumerate(zip(maps, options.spatial_scales, strict=True)):
        # On every other level a box is padding, which gives zeros.
        own = jnp.column_stack([jnp.where(levels == level, images, -1), rois[:, 2:]])
        parts.append(_pool_one_map(x, own, spatial_scale, options))
    return functools.reduce(jnp.add, parts)
