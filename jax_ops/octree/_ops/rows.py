"""Moving features between an octree's rows and other layouts, without arithmetic."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import FLOAT_DTYPES, ArrayOrList, Checks, wide_dtype
from jax_ops._core.row_moves import gather, scatter_add
from jax_ops.octree._ops.features import Place, check_rows, parse_features, parse_place
from jax_ops.octree._tree.tables import parse_kernel
from jax_ops.octree._tree.tree import Octree, nonempty_ranks, nonempty_rows, require_rows


def along_rows(values: Any, x: jax.Array) -> jax.Array:
    """One value for each row, in a shape that broadcasts to that of `x`."""
    return jax.lax.expand_dims(values, range(1, x.ndim))


def pad(x: ArrayOrList, octree: Octree, depth: int, *, value: ArrayLike = 0) -> jax.Array:
    """From rows for the non-empty nodes to rows for all.

    Args:
        x: `(octree.num_rows(depth, True), ...)`, in any dtype, so this serves labels too.
        octree: From `build_octree`.
        depth: The depth of `x`.
        value: A scalar for the empty nodes. Padding gets 0.

    Returns:
        `(octree.num_rows(depth), ...)`.
    """
    check = Checks("pad")
    x, place = check.array("x", x), parse_place(check, octree, depth, True)
    check_rows(check, x, octree, place, *x.shape[1:])
    value = check.array("value", value)
    check.shape("value", value)
    if isinstance(value, np.ndarray) and not jnp.issubdtype(x.dtype, jnp.inexact):
        with np.errstate(invalid="ignore"):
            if value.astype(jax.dtypes.canonicalize_dtype(x.dtype)) != value:
                check.refuse("value", f"fit the dtype of x, {x.dtype}", value)
    return _pad(x, value, octree, options=place.depth)


@ffi.jit_op(keeps_sharding_of="no axes")
def _pad(x: jax.Array, value: jax.Array, octree: Octree, depth: int) -> jax.Array:
    empty = octree.mask(depth) & (octree.children(depth) < 0)
    # A learned value's gradient is a long sum, which half precision must not round.
    dtype = wide_dtype(x.dtype) if x.dtype in FLOAT_DTYPES else x.dtype
    spread, filling = ffi.batched_together(
        gather(x, nonempty_ranks(octree, depth)), value.astype(dtype)
    )
    for extent in reversed(spread.shape):  # Not a broadcast, for the order of the gradient's sum.
        filling = ffi.repeat(filling, extent)
    return jnp.where(along_rows(empty, x), filling.astype(x.dtype), spread)


def depad(x: ArrayOrList, octree: Octree, depth: int) -> jax.Array:
    """From rows for all nodes to rows for the non-empty ones.

    Args:
        x: `(octree.num_rows(depth), ...)`, in any dtype.
        octree: From `build_octree`.
        depth: The depth of `x`.

    Returns:
        `(octree.num_rows(depth, True), ...)`.
    """
    check = Checks("depad")
    x, place = check.array("x", x), parse_place(check, octree, depth, False)
    check_rows(check, x, octree, place, *x.shape[1:])
    require_rows(check, octree, place.depth, ())
    return nonempty_part(x, octree, options=place.depth)


@ffi.jit_op(keeps_sharding_of="no axes")
def nonempty_part(x: jax.Array, octree: Octree, depth: int) -> jax.Array:
    return gather(x, nonempty_rows(octree, depth))


def to_columns(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    kernel_size: int | Sequence[int] = 3,
    stride: int = 1,
    nonempty: bool = False,
) -> jax.Array:
    """The features of each row of `octree.neighbors`, and 0 where it has -1.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a row for each non-empty node of `depth - 1`.
        nonempty: Whether features have rows for the non-empty nodes only.

    Returns:
        `(rows, taps, C)`.
    """
    check = Checks("to_columns")
    kernel = parse_kernel(check, kernel_size, stride)
    x, place = parse_features(check, x, octree, depth, nonempty, 1 - kernel[1])
    return _to_columns(x, octree, options=(place, kernel))


@ffi.jit_op(keeps_sharding_of="no axes")
def _to_columns(x: jax.Array, octree: Octree, options: tuple[Place, Any]) -> jax.Array:
    (depth, nonempty), (extents, stride) = options
    wide = x.astype(wide_dtype(x.dtype))  # For the sums in its gradient.
    return gather(wide, octree.neighbors(depth, extents, stride, nonempty)).astype(x.dtype)


def to_voxels(x: ArrayLike, octree: Octree, depth: int, *, nonempty: bool = False) -> jax.Array:
    """The features on a dense grid, with zeros where there is no row.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        nonempty: Whether features have rows for the non-empty nodes only.

    Returns:
        `(octree.batch_size, x, y, z, C)`, with `2**depth` cells a side.
    """
    check = Checks("to_voxels")
    x, place = parse_features(check, x, octree, depth, nonempty)
    if (cells := octree.batch_size * 8**place.depth) >= 2**31:
        check.refuse("depth", "give fewer than 2^31 voxels", f"{depth}, which gives {cells}")
    return _to_voxels(x, octree, options=place)


@ffi.jit_op(keeps_sharding_of="no axes")
def _to_voxels(x: jax.Array, octree: Octree, place: Place) -> jax.Array:
    side, cloud = 2**place.depth, octree.batch_id(*place)
    voxel = cloud
    for coordinate in octree.coords(*place).T:
        voxel = voxel * side + coordinate
    grid = scatter_add(x, jnp.where(cloud < 0, -1, voxel), octree.batch_size * side**3)
    return grid.reshape(octree.batch_size, side, side, side, x.shape[1])
