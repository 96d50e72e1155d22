"""The overlap of boxes, and their suppression, in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import ArrayOrList, Checks, wide_dtype
from jax_ops._core.refusal import is_known

_TILE = 128  # Sorted boxes are settled so many at a time.
_KEPT_TILE = 512  # They meet the boxes kept before them so many at a time.


def box_iou(a: ArrayOrList, b: ArrayOrList) -> jax.Array:
    """The intersection over the union of each pair of boxes. It is differentiable in both.

    Args:
        a: `(A, 4)` rows of x1, y1, x2, y2.
        b: `(B, 4)`, likewise.

    Returns:
        `(A, B)`, in float32 or wider. A box without area gives 0, and one with a NaN gives NaN.

    Examples:
        >>> jax_ops.box_iou([[0, 0, 2, 2]], [[1, 0, 4, 2], [5, 5, 6, 6]]).tolist()
        [[0.25, 0.0]]
    """
    check = Checks("box_iou")
    return _iou(_parse_boxes(check, "a", a, "A"), _parse_boxes(check, "b", b, "B"))


def nms(
    boxes: ArrayOrList,
    scores: ArrayOrList,
    threshold: float | jax.Array,
    *,
    max_output: int,
    classes: ArrayOrList | None = None,
) -> jax.Array:
    """Greedy non-maximum suppression, as torchvision's `nms` and `batched_nms`.

    By falling score, a box is kept unless its IoU with one kept before it exceeds the threshold.

    Args:
        boxes: `(N, 4)` rows of x1, y1, x2, y2. One without area, or with a NaN, overlaps nothing.
        scores: `(N,)`. Of equal ones the earlier comes first. -inf and NaN are padding.
        threshold: From 0 to 1.
        max_output: The static length of the result.
        classes: `(N,)` integers. A box then suppresses only those of its own class.

    Returns:
        `(max_output,)` int32: the kept boxes' indices by falling score, and then -1.

    Examples:
        >>> boxes = [[0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]]
        >>> jax_ops.nms(boxes, [0.7, 0.9, 0.8], 0.5, max_output=3).tolist()
        [1, 2, -1]
    """
    check = Checks("nms")
    corners, ranks = _parse_boxes(check, "boxes", boxes, "N"), check.reals("scores", scores)
    check.static("boxes", corners.shape)
    why = f"for boxes {corners.shape}"
    check.shape("scores", ranks, len(corners), why=why)
    kinds = None if classes is None else check.array("classes", classes)
    if kinds is not None:
        check.shape("classes", kinds, len(corners), why=why)
        if kinds.size and not jnp.issubdtype(kinds.dtype, jnp.integer):
            check.refuse("classes", "have an integer dtype", kinds.dtype, TypeError)
    limit = _parse_threshold(check, threshold, jax.dtypes.canonicalize_dtype(corners.dtype))
    size = check.integer("max_output", max_output, 0, 2**31 - 1)
    return _suppress(corners, ranks, kinds, limit, options=size)


def _parse_boxes(check: Checks, name: str, given: Any, count: str) -> Any:
    boxes = check.reals(name, given)
    check.shape(name, boxes, count, 4, why="with rows of x1, y1, x2 and y2")
    # A half-precision area would overflow.
    return boxes.astype(wide_dtype(boxes.dtype))


def _parse_threshold(check: Checks, given: Any, dtype: np.dtype) -> Any:
    threshold = check.reals("threshold", given)
    check.shape("threshold", threshold)
    if not is_known(threshold):
        return threshold.astype(dtype)
    if not 0 <= (exact := float(given)) <= 1:
        check.refuse("threshold", "be from 0 to 1", exact)
    # torchvision compares with the threshold in float64, which is as if it were rounded down.
    rounded = dtype.type(exact)
    return rounded if float(rounded) <= exact else np.nextafter(rounded, dtype.type(0))


@jax.jit
def _iou(a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = np.promote_types(a.dtype, b.dtype)
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = (
        a.astype(dtype).T[:, :, None],
        b.astype(dtype).T[:, None],
    )
    width = jnp.maximum(jnp.minimum(ax2, bx2) - jnp.maximum(ax1, bx1), 0)
    shared = width * jnp.maximum(jnp.minimum(ay2, by2) - jnp.maximum(ay1, by1), 0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return shared / jnp.where(union <= 0, 1, union)


def _overlaps(first: Any, second: Any, threshold: jax.Array) -> jax.Array:
    """Each of the two has boxes, and their classes."""
    return (_iou(first[0], second[0]) > threshold) & (first[1][:, None] == second[1][None])


def _settle(is_open: jax.Array, overlaps: jax.Array) -> jax.Array:
    """Which of a tile's open boxes are kept. Each round settles at least one more, from the top."""
    suppresses = jnp.triu(overlaps, 1)

    def again(state: Any) -> Any:
        return is_open & ~(suppresses & state[0][:, None]).any(0), state[0]

    return jax.lax.while_loop(lambda state: (state[0] != state[1]).any(), again, again([is_open]))[
        0
    ]


def _rows(arrays: Any, start: jax.Array, count: int) -> Any:
    return jax.tree.map(lambda own: jax.lax.dynamic_slice_in_dim(own, start, count), arrays)


@ffi.jit_op(keeps_sharding_of="no axes")
def _suppress(boxes: Any, scores: Any, classes: Any, threshold: Any, options: int) -> jax.Array:
    """`options` is the result's length."""
    boxes, scores, threshold = jax.lax.stop_gradient((boxes, scores, threshold))
    count, most = len(boxes), min(options, len(boxes))
    none = functools.partial(jnp.full_like, scores, -1, np.int32)
    if most == 0:
        return none(shape=options)
    is_real = scores > -np.inf
    order = jnp.argsort(jnp.where(is_real, -scores, np.inf), stable=True).astype(np.int32)
    order, real_count = jnp.pad(order, (0, -count % _TILE)), is_real.sum(dtype=np.int32)
    ordered = boxes[order], (none() if classes is None else classes)[order], order
    kept_tile = min(_KEPT_TILE, most)
    # The empty places hold boxes without area, which overlap nothing.
    room = most + -most % kept_tile
    kept = (
        *(jnp.zeros_like(own, shape=(room, *own.shape[1:])) for own in ordered[:2]),
        none(shape=room),
    )

    def add_tile(state: Any) -> Any:
        start, kept, size = state
        tile = _rows(ordered, start, _TILE)

        def against_kept(number: jax.Array, is_open: jax.Array) -> jax.Array:
            return is_open & ~_overlaps(
                _rows(kept, number * kept_tile, kept_tile), tile, threshold
            ).any(0)

        is_open = start + jnp.arange(_TILE, dtype=np.int32) < real_count
        is_open = jax.lax.fori_loop(np.int32(0), -(-size // kept_tile), against_kept, is_open)
        is_kept = _settle(is_open, _overlaps(tile, tile, threshold))
        places = jnp.where(is_kept, size + jnp.cumsum(is_kept, dtype=np.int32) - 1, room)
        kept = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), kept, tile)
        return start + _TILE, kept, size + is_kept.sum(dtype=np.int32)

    zero = jnp.zeros_like(real_count)
    _, kept, _ = jax.lax.while_loop(
        lambda state: (state[0] < real_count) & (state[2] < most), add_tile, (zero, kept, zero)
    )
    return jnp.pad(kept[2][:most], (0, options - most), constant_values=-1)
