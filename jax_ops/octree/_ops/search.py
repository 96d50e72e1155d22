"""Finding the rows of cells, of points, and of another tree's nodes."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, ArrayOrList, Checks
from jax_ops._core.row_moves import as_int32, gather
from jax_ops.octree._ops.features import Place, check_depths, check_rows, parse_place
from jax_ops.octree._tree.tree import (
    Octree,
    nonempty_ranks,
    parse_octree,
    refuse_borrowed_cube,
    refuse_stack,
)


def search(octree: Octree, depth: int, cells: ArrayOrList, *, nonempty: bool = False) -> jax.Array:
    """The row of each cell, or -1 if the octree has none there. Nothing wraps round.

    Args:
        octree: From `build_octree`.
        depth: The depth of the cells.
        cells: `(Q, 4)` integers: x, y, z and the cloud.
        nonempty: Whether to count the rows of the non-empty nodes only.

    Returns:
        `(Q,)` in int32.

    Examples:
        >>> tree = jax_ops.octree.build_from_voxels([[7, 7, 7], [0, 1, 2]])
        >>> cells = [[7, 7, 7, 0], [0, 1, 2, 0], [8, 1, 2, 0]]
        >>> jax_ops.octree.search(tree, 3, cells, nonempty=True).tolist()
        [1, 0, -1]
    """
    check = Checks("search")
    place, cells = parse_place(check, octree, depth, nonempty), check.array("cells", cells)
    check.shape("cells", cells, "Q", 4)
    if not jnp.issubdtype(cells.dtype, jnp.integer):
        check.refuse(
            "cells", "have an integer dtype (`locate` takes points)", cells.dtype, TypeError
        )
    return _search(as_int32(cells), octree, options=place)


@ffi.jit_op(keeps_sharding_of="the batch")
def _search(cells: jax.Array, octree: Octree, place: Place) -> jax.Array:
    *cell, cloud = cells.T
    return find_rows(octree, place, jnp.where(cloud < octree.batch_size, cloud, -1), *cell)


def locate(octree: Octree, depth: int, points: ArrayOrList, *, nonempty: bool = False) -> jax.Array:
    """The row of the cell that holds each point, or -1 if there is none.

    Each point that an octree was built from finds its own node.

    Args:
        octree: From `build_octree`.
        depth: The depth of the cells.
        points: `(Q, 4)`: x, y, z in [-1, 1], and the cloud. See `pad_points`.
        nonempty: Whether to count the rows of the non-empty nodes only.

    Returns:
        `(Q,)` in int32.
    """
    check = Checks("locate")
    place = parse_place(check, octree, depth, nonempty)
    refuse_borrowed_cube(check, octree, "the cell of a point")
    return _locate(parse_points(check, points), octree, options=place)


@ffi.jit_op(keeps_sharding_of="the batch")
def _locate(points: jax.Array, octree: Octree, place: Place) -> jax.Array:
    return rows_of_points(octree, place, points)


def align(
    x: ArrayOrList, octree: Octree, depth: int, *, onto: Octree, nonempty: bool = False
) -> jax.Array:
    """The rows of `x` at the nodes of another octree, and 0 where `octree` has none.

    Args:
        x: `(octree.num_rows(depth, nonempty), ...)`, in any dtype.
        octree: The tree of `x`.
        depth: The depth of `x`.
        onto: The tree of the result. It may have another capacity.
        nonempty: Whether both have rows for the non-empty nodes only.

    Returns:
        `(onto.num_rows(depth, nonempty), ...)`.
    """
    check = Checks("align")
    x, place = check.array("x", x), parse_place(check, octree, depth, nonempty)
    check_rows(check, x, octree, place, *x.shape[1:])
    refuse_stack(check, parse_octree(check, "onto", onto))
    if onto.depth < place.depth:
        check.refuse("onto", f"reach depth {place.depth}", f"an octree of depth {onto.depth}")
    check_depths(check, onto, place, place.depth)
    return _align(x, octree, onto, options=place)


@ffi.jit_op(keeps_sharding_of="no axes")
def _align(x: jax.Array, octree: Octree, onto: Octree, place: Place) -> jax.Array:
    cells = jnp.column_stack([onto.coords(*place), onto.batch_id(*place)])
    return gather(x, _search(cells, octree, options=place))


def parse_points(check: Checks, points: Any) -> AnyArray:
    queries = check.reals("points", points)
    check.shape("points", queries, "Q", 4)
    if jnp.issubdtype(queries.dtype, jnp.floating) and queries.dtype.itemsize == 2:
        check.refuse("points", "be float32 or wider, to tell cells apart", queries.dtype, TypeError)
    return queries


def is_query(points: jax.Array, batch_size: int) -> jax.Array:
    """False on padding."""
    return jnp.isfinite(points).all(1) & (points[:, 3] >= 0) & (points[:, 3] < batch_size)


def cells_of(points: jax.Array, depth: int, batch_size: int) -> tuple[jax.Array, ...]:
    """Each point's cloud or -1, its cell, and its offset from that cell's centre."""
    points = points.astype(jnp.float32)  # As the builder does, so that the cells are its own.
    inside = is_query(points, batch_size) & (jnp.abs(points[:, :3]) <= 1).all(1)
    points = jnp.where(inside[:, None], points, -1)
    scaled = (points[:, :3] + 1) * 2.0 ** (depth - 1)
    cells = jnp.minimum(jnp.floor(scaled), 2**depth - 1)
    return points[:, 3].astype(jnp.int32), cells.astype(jnp.int32), scaled - cells - 0.5


def rows_of_points(octree: Octree, place: Place, points: jax.Array) -> jax.Array:
    cloud, cells, _ = cells_of(points, place.depth, octree.batch_size)
    return find_rows(octree, place, cloud, *cells.T)


def child_row(rank: jax.Array, bit: int, x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """Below a non-empty node, the row of the octant that this bit of the coordinates names."""
    octant = 4 * ((x >> bit) & 1) + 2 * ((y >> bit) & 1) + ((z >> bit) & 1)
    return jnp.where(rank < 0, -1, 8 * rank + octant)


def find_rows(octree: Octree, place: Place, cloud: jax.Array, *cell: jax.Array) -> Any:
    """The row of each x, y, z cell, or -1. Walks down from the cloud's root."""
    x, y, z = cell
    # A coordinate outside the cube, on either side, has a bit set above those of the depth.
    is_inside = ((x | y | z) >> place.depth) == 0
    row: Any = jnp.where(is_inside & (cloud >= 0), cloud, -1)
    for depth in range(place.depth):
        if depth >= octree.full_depth:  # Above it, a node's rank is its row.
            row = gather(octree.children(depth), row, fill=-1)
        row = child_row(row, place.depth - 1 - depth, x, y, z)
    if place.nonempty:
        return gather(nonempty_ranks(octree, place.depth), row, fill=-1)
    # A tree that is still growing has non-empty nodes without children.
    return jnp.where(row < octree.num_nodes(place.depth), row, -1)
