"""Features at arbitrary points, and at the next depth's nodes."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._core.row_moves import gather
from jax_ops.octree._ops.blend import average
from jax_ops.octree._ops.features import Place, parse_features
from jax_ops.octree._ops.search import find_rows, is_query, parse_points, rows_of_points
from jax_ops.octree._tree.tables import OCTANTS
from jax_ops.octree._tree.tree import Octree, nonempty_rows, refuse_borrowed_cube, unchecked

Method = Literal["linear", "nearest"]
METHODS = get_args(Method)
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
    points = parse_points(check, points)
    refuse_borrowed_cube(check, octree, "the cell of a point")
    return _interpolate(
        x, points, octree, options=_parse_options(check, place, method, implementation)
    )


def _parse_options(check: Checks, place: Place, method: Any, implementation: Any) -> _Options:
    return place, check.choice("method", method, METHODS), check.implementation(implementation)


@ffi.jit_op(keeps_sharding_of="no axes")
def _interpolate(x: jax.Array, points: jax.Array, octree: Octree, options: _Options) -> jax.Array:
    place, method, implementation = options
    points = ffi.batched_with(points, octree.children(0), implementation=implementation)
    if method == "nearest":
        return average(x, 1, rows_of_points(octree, place, points)[:, None], 0, implementation)
    points = points.astype(wide_dtype(points.dtype))
    # Further out there are no cells, and the conversion to int32 could overflow.
    valid = is_query(points, octree.batch_size) & (jnp.abs(points[:, :3]) <= 4).all(1)
    points = jnp.where(valid[:, None], points, 0)
    scaled = (points[:, :3] + 1) * 2.0 ** (place.depth - 1)
    cloud = jnp.where(valid, points[:, 3].astype(jnp.int32), -1)
    base = jnp.floor(scaled - 0.5)
    corners = (base[:, axis, None].astype(jnp.int32) + OCTANTS[None, :, axis] for axis in range(3))
    rows = find_rows(octree, place, cloud[:, None], *corners)
    fraction = (scaled - 0.5 - base).astype(wide_dtype(x.dtype))
    along_x, along_y, along_z = (
        jnp.where(OCTANTS[None, :, axis] == 1, fraction[:, axis, None], 1 - fraction[:, axis, None])
        for axis in range(3)
    )
    return average(x, along_x * along_y * along_z, rows, 1e-12, implementation)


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


@ffi.jit_op(keeps_sharding_of="no axes")
def _upsample(x: jax.Array, octree: Octree, options: _Options) -> jax.Array:
    (depth, nonempty), method, implementation = options
    around = octree.neighbors(depth, nonempty=nonempty)
    if not nonempty:  # Nodes that are not split yet have no children to write to.
        around = gather(around, nonempty_rows(unchecked(octree), depth), fill=-1)
    # A child's centre is a quarter of the way from its parent's to the neighbours on its side.
    steps = OCTANTS if method == "linear" else OCTANTS[:1]
    columns = ((2 * OCTANTS[:, None] - 1) * steps[None]) @ np.array([9, 3, 1]) + 13
    # With plain indexing, jax 0.12.2 fails on this constant inside a partly manual shard_map.
    table: Any = jnp.take(around, columns.ravel(), axis=1, mode="clip").reshape(-1, len(steps))
    if nonempty:
        table = gather(table, nonempty_rows(octree, depth + 1), fill=-1)
    else:  # A tree that is still growing has non-empty nodes without children.
        table = jnp.where(octree.mask(depth + 1)[:, None], table, -1)
    weights = np.where(steps, 0.25, 0.75).prod(1)[None]
    return average(x, weights, table, 1e-12 if method == "linear" else 0, implementation)
