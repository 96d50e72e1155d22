"""Precise RoI pooling (Jiang et al., 2018): exact means of the bilinear map over bins."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops import _ffi
from jax_ops._checks import ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._xla_tricks import straight_through

Layout = Literal["NHWC", "NCHW"]


@dataclasses.dataclass(frozen=True)
class _Options(_ffi.Options):
    output_size: tuple[int, ...]
    spatial_scale: float
    channels_first: bool
    images_shape: tuple[int, ...] = ()  # Of the kernels' x, which the backward one does not get.

    def attributes(self) -> dict[str, int | float]:
        return {"spatial_scale": self.spatial_scale, "channels_first": self.channels_first}


def prroi_pool(
    x: ArrayLike,
    rois: ArrayOrList,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    layout: Layout = "NHWC",
    implementation: Implementation = "auto",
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

    Returns:
        `(*rois.shape[:-1], ph, pw, C)`, or `(*rois.shape[:-1], C, ph, pw)`, in the dtype of `x`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[None, :, None], (8, 8, 1))  # The value is x.
        >>> jax_ops.prroi_pool(ramp, [[1, 1, 5, 3]], output_size=(1, 2)).ravel().tolist()
        [2.0, 4.0]
    """
    check = Checks("prroi_pool")
    x, rois = check.floats("x", x), check.reals("rois", rois)
    layout = check.choice("layout", layout, get_args(Layout))
    if x.ndim not in (3, 4):
        check.refuse("x", f"have the axes {layout}, or {layout[1:]} for one image", x.shape)
    if x.ndim == 3:
        check.shape("rois", rois, "R", 4, why=f"for the one image x {x.shape}")
    elif rois.ndim == 2 and rois.shape[1] == 5:
        if rois.dtype in (jnp.bfloat16, jnp.float16):
            expected = "be float32 or wider when it holds image indices"
            check.refuse("rois", expected, rois.dtype, TypeError)
    else:
        check.shape("rois", rois, x.shape[0], "R", 4, why=f"or (R, 5) for the images x {x.shape}")
    options = _Options(
        check.implementation(implementation),
        check.integers("output_size", output_size, 2, 1),
        check.positive("spatial_scale", spatial_scale),
        layout == "NCHW",
    )
    channels = x.shape[-3 if options.channels_first else -1]
    check.addressable("the result", (*rois.shape[:-1], *options.output_size, channels), x.dtype)
    return (_by_image if rois.ndim == 3 else _all_boxes)(x, rois, options=options)


def _prroi_pool(x: jax.Array, rois: jax.Array, options: _Options) -> jax.Array:
    # Every form becomes stacks of images, each with a list of boxes. A row of 4 is on image 0.
    if rois.shape[-1] == 4:
        x = jnp.expand_dims(x, -4)
    rois = rois.astype(np.promote_types(wide_dtype(x.dtype), wide_dtype(rois.dtype)))
    options = dataclasses.replace(options, images_shape=x.shape)
    return (_plain if options.implementation == "xla" else _native)(x, rois, options)


# Only boxes that come with their image can be sharded as the images are.
_by_image = _ffi.jit_op(keeps_sharding_of="the batch")(_prroi_pool)
_all_boxes = _ffi.jit_op(keeps_sharding_of="no axes")(_prroi_pool)


# The plain-JAX definition. csrc/prroi/geometry.h has the same formulas.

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


def _plain(x: jax.Array, rois: jax.Array, options: _Options) -> jax.Array:
    if rois.ndim == 3:
        return jax.vmap(lambda images, boxes: _plain(images, boxes, options))(x, rois)
    axes = "nchw" if options.channels_first else "nhwc"
    images, height, width = (x.shape[axes.index(axis)] for axis in "nhw")
    Checks("prroi_pool").static("a stack of maps", (images, height, width))
    index = jnp.trunc(rois[:, 0]) if rois.shape[1] == 5 else jnp.zeros_like(rois[:, 0])
    boxes = rois[:, -4:] * options.spatial_scale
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


def _plain_backward(rois: jax.Array, dy: jax.Array, options: _Options) -> tuple[jax.Array]:
    x = jnp.zeros_like(dy, shape=options.images_shape)
    return jax.vjp(lambda x: _plain(x, rois, options), x)[1](dy)


def _plain_box_backward(
    x: jax.Array, rois: jax.Array, dy: jax.Array, options: _Options
) -> tuple[jax.Array]:
    return jax.vjp(lambda rois: _plain(x, rois, options), rois)[1](dy)


# The kernels: separate calls, so that XLA drops a gradient that nobody uses.


def _pooled_type(x: Any, rois: Any, options: _Options) -> list[tuple[tuple[int, ...], Any]]:
    if options.channels_first:
        return [((*rois.shape[:-1], x.shape[-3], *options.output_size), x.dtype)]
    return [((*rois.shape[:-1], *options.output_size, x.shape[-1]), x.dtype)]


_forward = _ffi.Kernel(
    "prroi_forward", twin=lambda *arguments: (_plain(*arguments),), results=_pooled_type
)
_backward = _ffi.Kernel(
    "prroi_backward",
    twin=_plain_backward,
    results=lambda rois, dy, options: [(options.images_shape, dy.dtype)],
)
_box_backward = _ffi.Kernel(
    "prroi_box_backward",
    twin=_plain_box_backward,
    results=lambda x, rois, *_: [(rois.shape, rois.dtype)],
)


def _native_forward(
    x: jax.Array, rois: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _forward(x, rois, options=options, split=rois.ndim - 2)[0], (x, rois)


def _native_backward(options: _Options, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, rois = saved
    (dx,) = _backward(rois, dy, options=options, split=rois.ndim - 2)
    (drois,) = _box_backward(x, rois, dy, options=options, split=rois.ndim - 2)
    return dx, drois


_native = _ffi.differentiable(_native_forward, _native_backward)
