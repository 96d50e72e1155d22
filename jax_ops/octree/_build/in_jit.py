"""`build_in_jit`: an octree from points on the device, from the top down and without a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import ArrayOrList, Checks
from jax_ops._core.refusal import is_known, refuse_if
from jax_ops._core.row_moves import gather, scatter_add
from jax_ops.octree._build import grow
from jax_ops.octree._ops import search
from jax_ops.octree._tree.capacity import Capacity, CapacityError, all_rows, parse_capacity
from jax_ops.octree._build.grow import Overflow
from jax_ops.octree._tree.levels import Leaves
from jax_ops.octree._tree.tree import Octree


class _Placed(NamedTuple):
    """What the points give the tree, beside the leaf of each."""

    offsets: jax.Array  # Each point's, from its cell's centre.
    counts: jax.Array  # The points in each node of the finest depth.
    children: list[jax.Array]  # The ranks of each depth, from the full one.
    dropped: jax.Array


class _Faults(NamedTuple):
    outside: jax.Array  # A point is outside the cube, or not finite.
    unnumbered: jax.Array  # A point's cloud is neither a whole number from 0, nor -1.
    beyond_batch: jax.Array
    overfull: list[jax.Array]  # For each depth, from the full one.


def build_in_jit(
    points: ArrayOrList,
    capacity: Capacity,
    *,
    normals: ArrayOrList | None = None,
    features: ArrayOrList | None = None,
    overflow: Overflow = "error",
) -> tuple[Octree, jax.Array]:
    """What `build_octree` gives with this capacity, but on the device.

    Args:
        points: `(Q, 4)`: x, y, z in [-1, 1], and the cloud, in any order. See `pad_points`.
        capacity: The depths, the batch size and the shapes. It is static under `jit`.
        normals: `(Q, 3)`.
        features: `(Q, C)`.
        overflow: What happens to points that are outside the cube, not finite or beyond the
            capacity: an "error", or "drop" to leave them out. Beyond the capacity the last nodes
            go, and so the last clouds' first.

    Returns:
        The octree, and the int32 number of points that were dropped. Padding, with the cloud -1,
        does not count.

    Raises:
        CapacityError: If the batch does not fit `capacity`. A compiled program raises JAX's
            runtime error.
        ValueError: If a point is outside the cube or not finite, or has no cloud. The same holds.

    Examples:
        >>> capacity = jax_ops.octree.Capacity(3, 1, 1, (1, 2, 2, 2))
        >>> points = jnp.array([[0.1, 0.2, 0.3, 0], [0.9, 0.9, 1.5, 0], [0, 0, 0, -1]])
        >>> tree, dropped = jax_ops.octree.build_in_jit(points, capacity, overflow="drop")
        >>> tree.coords(3, nonempty=True).tolist(), int(dropped)
        ([[4, 4, 5], [-1, -1, -1]], 1)
    """
    check = Checks("build_in_jit")
    points, capacity = search.parse_points(check, points), parse_capacity(check, capacity)
    if normals is not None:
        normals = check.reals("normals", normals)
        check.shape("normals", normals, len(points), 3, why="to match the points")
    if features is not None:
        features = check.reals("features", features)
        check.shape("features", features, len(points), "C", why="to match the points")
    overflow = grow.parse_overflow(check, overflow)
    leaf, placed, faults = _place(points, options=capacity)
    if overflow == "error":
        # Every table and every mean derives from the ranks.
        children, dropped = _refuse(check, faults, capacity, placed.children, placed.dropped)
        placed = placed._replace(children=children, dropped=dropped)
    return _build_in_jit(leaf, placed, normals, features, options=capacity), placed.dropped


def _refuse(
    check: Checks,
    faults: _Faults,
    capacity: Capacity,
    children: list[jax.Array],
    dropped: jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    outside = (
        f"{check.op}: points must be finite and in [-1, 1], and some are not. See "
        'jax_ops.octree.normalize_points, or give overflow="drop" to leave them out'
    )
    unnumbered = (
        f"{check.op}: each point's cloud must be a whole number from 0, or -1 on padding, and some "
        "are not. See jax_ops.octree.pad_points"
    )
    too_many_clouds = (
        f"{check.op}: some points belong to a cloud beyond the capacity's {capacity.batch_size}. "
        'Plan a capacity for more clouds, or give overflow="drop" to leave them out'
    )
    of_points = {outside: faults.outside, unnumbered: faults.unnumbered}
    of_capacity = {too_many_clouds: faults.beyond_batch}
    for depth, flag in enumerate(faults.overfull, capacity.full_depth):
        of_capacity[grow.overflow_message(check, depth, capacity.nonempty[depth])] = flag
    if is_known(faults.outside):  # Only then do the two kinds differ in their exception.
        refuse_if(of_points, ())
    return refuse_if(of_points | of_capacity, (children, dropped), CapacityError)


@ffi.jit_op(keeps_sharding_of="no axes")
def _place(points: jax.Array, capacity: Capacity) -> tuple[jax.Array, _Placed, _Faults]:
    """Takes the points down through the depths. A point without room ends at the leaf -1."""
    rank, cells, offsets = search.cells_of(points, capacity.depth, capacity.batch_size)
    children, overfull = [], []
    sizes = all_rows(capacity.full_depth, capacity.batch_size, capacity.nonempty)
    for depth, rows in enumerate(sizes):
        rank = search.child_row(rank, capacity.depth - depth, *cells.T) if depth else rank
        if depth >= capacity.full_depth:  # Above it, a node's rank is its row.
            counts = scatter_add(jnp.ones_like(rank), rank, rows)
            children.append(grow.ranks(counts > 0, capacity.nonempty[depth]))
            overfull.append(((counts > 0) & (children[-1] < 0)).any())
            rank = gather(children[-1], rank, fill=-1)
    points = points.astype(np.float32)
    cloud = points[:, 3]
    is_real = cloud != -1
    faults = _Faults(
        outside=(is_real & ~(jnp.abs(points[:, :3]) <= 1).all(1)).any(),
        unnumbered=((cloud < -1) | (cloud != jnp.floor(cloud))).any(),
        beyond_batch=(cloud >= capacity.batch_size).any(),
        overfull=overfull,
    )
    dropped = (is_real & (rank < 0)).sum(dtype=np.int32)
    return rank, _Placed(offsets, counts, children, dropped), faults


@ffi.jit_op(keeps_sharding_of="no axes")
def _build_in_jit(
    leaf: jax.Array,
    placed: _Placed,
    normals: jax.Array | None,
    features: jax.Array | None,
    capacity: Capacity,
) -> Octree:
    first, *finer = _without_childless(placed.children)
    levels = grow.full_levels(capacity, first)
    for marks in finer:
        levels.append(grow.grow(levels[-1], capacity.nonempty[len(levels)], marks))
    counts = gather(placed.counts, levels[-1].nonempty_rows)
    shares = 1 / jnp.maximum(counts, 1).astype(np.float32)[:, None]

    def mean(values: jax.Array) -> jax.Array:
        # The second pass mends what a long sum in float32 loses.
        values = values.astype(np.float32)
        rough = jax.lax.stop_gradient(scatter_add(values, leaf, len(shares)) * shares)
        rough = jnp.where(jnp.isfinite(rough), rough, 0)
        return rough + scatter_add(values - gather(rough, leaf), leaf, len(shares)) * shares

    leaves = Leaves(*jax.tree.map(mean, (placed.offsets, normals, features)))
    if leaves.normals is not None:
        sums = leaves.normals / shares
        length = jnp.sqrt(jnp.maximum((sums * sums).sum(1, keepdims=True), 1e-24))
        leaves = leaves._replace(normals=sums / length)
    return grow.assemble(capacity, levels, leaves)


def _without_childless(children: list[jax.Array]) -> list[jax.Array]:
    """The marks of each depth, less the nodes whose points were all dropped further down.

    Those come last, so the others keep their ranks.
    """
    marks = [children[-1] >= 0]
    for ranks in reversed(children[:-1]):
        marks.insert(0, gather(marks[0].reshape(-1, 8).any(1), ranks))
    return marks
