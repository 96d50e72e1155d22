"""Features at arbitrary points, and at the next depth's nodes."""

import itertools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops import _ffi
from jax_ops._checks import ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._row_moves import gather
from jax_ops.octree._blend import average
from jax_ops.octree._features import Place, parse_features
from jax_ops.octree._tree import Octree, nonempty_rows

Method = Literal["linear", "nearest"]
METHODS = get_args(Method)
_OCTANTS = np.array([*itertools.product((0, 1), repeat=3)], np.int32)
_Options = tuple[Place, Method, Implementation]


def interpolate(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    points: ArrayOrList,
    method: Method = "linear",
    nonempty: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`(Q, C)`: the features at query points.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`.
        octree: From `build_octree`.
        depth: The depth of `x`.
        points: `(Q, 4)`: x, y, z in [-1, 1], and the cloud. See `pad_points`. A query that is not
            finite, or names no cloud of the batch, gives zeros.
        method: "nearest" takes the row of the query's cell, if it has one. "linear" blends those of
            the eight nearest cell centres that have rows, and is differentiable in `points`.
        nonempty: Whether `x` has rows for the non-empty nodes only.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
    """
    check = Checks("interpolate")
    x, place = parse_features(check, x, octree, depth, nonempty)
    points = check.reals("points", points)
    check.shape("points", points, "Q", 4)
    if jnp.issubdtype(points.dtype, jnp.floating) and points.dtype.itemsize == 2:
        check.refuse("points", "be float32 or wider, to tell cells apart", points.dtype, TypeError)
    return _interpolate(
        x, points, octree, options=_parse_options(check, place, method, implementation)
    )


def _parse_options(check: Checks, place: Place, method: Any, implementation: Any) -> _Options:
    return place, check.choice("method", method, METHODS), check.implementation(implementation)


def is_query(points: jax.Array, octree: Octree) -> jax.Array:
    """False on padding."""
    return jnp.isfinite(points).all(1) & (points[:, 3] >= 0) & (points[:, 3] < octree.batch_size)


@_ffi.jit_op(keeps_sharding_of="no axes")
def _interpolate(x: jax.Array, points: jax.Array, octree: Octree, options: _Options) -> jax.Array:
    place, method, implementation = options
    points = _ffi.batched_with(points, octree.children(0), implementation=implementation)
    # The nearest cell is chosen in float32, as the builder chooses it.
    points = points.astype(jnp.float32 if method == "nearest" else wide_dtype(points.dtype))
    # Further out there are no cells, and the conversion to int32 could overflow.
    valid = is_query(points, octree) & (jnp.abs(points[:, :3]) <= 4).all(1)
    points = jnp.where(valid[:, None], points, 0)
    scaled = (points[:, :3] + 1) * 2.0 ** (place.depth - 1)
    cloud = jnp.where(valid, points[:, 3].astype(jnp.int32), -1)
    if method == "nearest":
        cells = jnp.minimum(jnp.floor(scaled).astype(jnp.int32), 2**place.depth - 1)
        inside = (jnp.abs(points[:, :3]) <= 1).all(1)
        rows = _find_rows(octree, place, jnp.where(inside, cloud, -1), *cells.T)
        return average(x, 1, rows[:, None], 0, implementation)

    base = jnp.floor(scaled - 0.5)
    corners = (base[:, axis, None].astype(jnp.int32) + _OCTANTS[None, :, axis] for axis in range(3))
    rows = _find_rows(octree, place, cloud[:, None], *corners)
    fraction = (scaled - 0.5 - base).astype(wide_dtype(x.dtype))
    along_x, along_y, along_z = (
        jnp.where(
            _OCTANTS[None, :, axis] == 1, fraction[:, axis, None], 1 - fraction[:, axis, None]
        )
        for axis in range(3)
    )
    return average(x, along_x * along_y * along_z, rows, 1e-12, implementation)


def _find_rows(octree: Octree, place: Place, cloud: jax.Array, *cell: jax.Array) -> Any:
    """The row of each x, y, z cell, or -1. Walks down from the cloud's root."""
    x, y, z = cell
    # A coordinate outside the cube, on either side, has a bit set above those of the depth.
    is_inside = ((x | y | z) >> place.depth) == 0
    row: Any = jnp.where(is_inside, cloud, -1)
    for depth in range(place.depth):
        if depth >= octree.full_depth:  # Above it, a node's rank is its row.
            row = gather(octree.children(depth), row, fill=-1)
        bit = place.depth - 1 - depth
        octant = 4 * ((x >> bit) & 1) + 2 * ((y >> bit) & 1) + ((z >> bit) & 1)
        row = jnp.where(row < 0, -1, 8 * row + octant)
    return gather(octree.children(place.depth), row, fill=-1) if place.nonempty else row


def upsample(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    method: Method = "linear",
    nonempty: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`interpolate` at the centres of the nodes of `depth + 1`.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        method: "linear", or "nearest" to copy each parent.
        nonempty: Whether features have rows for the non-empty nodes only.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows, C)` at `depth + 1`.
    """
    check = Checks("upsample")
    x, place = parse_features(check, x, octree, depth, nonempty, 1)
    return _upsample(x, octree, options=_parse_options(check, place, method, implementation))


@_ffi.jit_op(keeps_sharding_of="no axes")
def _upsample(x: jax.Array, octree: Octree, options: _Options) -> jax.Array:
    (depth, nonempty), method, implementation = options
    around = octree.neighbors(depth, nonempty=nonempty)
    if not nonempty:
        around = gather(around, nonempty_rows(octree, depth), fill=-1)
    # A child's centre is a quarter of the way from its parent's to the neighbours on its side.
    steps = _OCTANTS if method == "linear" else _OCTANTS[:1]
    columns = ((2 * _OCTANTS[:, None] - 1) * steps[None]) @ np.array([9, 3, 1]) + 13
    # With plain indexing, jax 0.12.2 fails on this constant inside a partly manual shard_map.
    table: Any = jnp.take(around, columns.ravel(), axis=1, mode="clip").reshape(-1, len(steps))
    if nonempty:
        table = gather(table, nonempty_rows(octree, depth + 1), fill=-1)
    weights = np.where(steps, 0.25, 0.75).prod(1)[None]
    return average(x, weights, table, 1e-12 if method == "linear" else 0, implementation)
