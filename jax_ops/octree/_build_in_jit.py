"""`build_in_jit`: an octree from points on the device, from the top down and without a sort."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import _ffi
from jax_ops._checks import ArrayOrList, Checks
from jax_ops._row_moves import gather, scatter_add
from jax_ops.octree import _grow, _search
from jax_ops.octree._capacity import Capacity, all_rows, parse_capacity
from jax_ops.octree._levels import Leaves
from jax_ops.octree._tree import Octree


def build_in_jit(
    points: ArrayOrList,
    capacity: Capacity,
    *,
    normals: ArrayOrList | None = None,
    features: ArrayOrList | None = None,
) -> tuple[Octree, jax.Array]:
    """What `build_octree` gives with this capacity, but on the device, and without raising.

    Args:
        points: `(Q, 4)`: x, y, z in [-1, 1], and the cloud, in any order. See `pad_points`.
        capacity: The depths, the batch size and the shapes. It is static under `jit`.
        normals: `(Q, 3)`.
        features: `(Q, C)`.

    Returns:
        The octree, and the int32 number of points that it leaves out: those that are outside the
        cube, not finite or beyond the capacity. Padding, with the cloud -1, does not count. Beyond
        the capacity the last nodes go, and so the last clouds' first.

    Examples:
        >>> capacity = jax_ops.octree.Capacity(3, 1, 1, (1, 2, 2, 2))
        >>> points = jnp.array([[0.1, 0.2, 0.3, 0], [0.9, 0.9, 1.5, 0], [0, 0, 0, -1]])
        >>> tree, dropped = jax_ops.octree.build_in_jit(points, capacity)
        >>> tree.coords(3, nonempty=True).tolist(), int(dropped)
        ([[4, 4, 5], [-1, -1, -1]], 1)
    """
    check = Checks("build_in_jit")
    points, capacity = _search.parse_points(check, points), parse_capacity(check, capacity)
    if normals is not None:
        normals = check.reals("normals", normals)
        check.shape("normals", normals, len(points), 3, why="to match the points")
    if features is not None:
        features = check.reals("features", features)
        check.shape("features", features, len(points), "C", why="to match the points")
    return _build_in_jit(points, normals, features, options=capacity)


@_ffi.jit_op(keeps_sharding_of="no axes")
def _build_in_jit(
    points: jax.Array, normals: jax.Array | None, features: jax.Array | None, capacity: Capacity
) -> tuple[Octree, jax.Array]:
    cloud, cells, offsets = _search.cells_of(points, capacity.depth, capacity.batch_size)
    leaf, counts, children = _descend(cloud, cells, capacity)
    first, *finer = _without_childless(children)
    levels = _grow.full_levels(capacity, first)
    for marks in finer:
        levels.append(_grow.grow(levels[-1], capacity.nonempty[len(levels)], marks))
    counts = gather(counts, levels[-1].nonempty_rows)
    shares = 1 / jnp.maximum(counts, 1).astype(np.float32)[:, None]

    def mean(values: jax.Array) -> jax.Array:
        # The second pass mends what a long sum in float32 loses.
        values = values.astype(np.float32)
        rough = jax.lax.stop_gradient(scatter_add(values, leaf, len(shares)) * shares)
        rough = jnp.where(jnp.isfinite(rough), rough, 0)
        return rough + scatter_add(values - gather(rough, leaf), leaf, len(shares)) * shares

    leaves = Leaves(*jax.tree.map(mean, (offsets, normals, features)))
    if leaves.normals is not None:
        sums = leaves.normals / shares
        length = jnp.sqrt(jnp.maximum((sums * sums).sum(1, keepdims=True), 1e-24))
        leaves = leaves._replace(normals=sums / length)
    dropped = ((leaf < 0) & (points[:, 3].astype(np.float32) != -1)).sum(dtype=np.int32)
    return _grow.assemble(capacity, levels, leaves), dropped


def _descend(
    cloud: jax.Array, cells: jax.Array, capacity: Capacity
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """Each point's leaf or -1, each finest node's points, and the ranks from the full depth."""
    rank, children = cloud, []
    sizes = all_rows(capacity.full_depth, capacity.batch_size, capacity.nonempty)
    for depth, rows in enumerate(sizes):
        rank = _search.child_row(rank, capacity.depth - depth, *cells.T) if depth else rank
        if depth >= capacity.full_depth:  # Above it, a node's rank is its row.
            counts = scatter_add(jnp.ones_like(rank), rank, rows)
            children.append(_grow.ranks(counts > 0, capacity.nonempty[depth]))
            rank = gather(children[-1], rank, fill=-1)
    return rank, counts, children


def _without_childless(children: list[jax.Array]) -> list[jax.Array]:
    """The marks of each depth, less the nodes whose points were all dropped further down.

    Those come last, so the others keep their ranks.
    """
    marks = [children[-1] >= 0]
    for ranks in reversed(children[:-1]):
        marks.insert(0, gather(marks[0].reshape(-1, 8).any(1), ranks))
    return marks
