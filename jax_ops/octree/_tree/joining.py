"""Joins the arrays of octrees on the host, and pads them to a capacity."""

from collections.abc import Sequence

import jax
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops.octree._tree.capacity import Capacity, all_rows
from jax_ops.octree._tree.levels import Arrays, Clouds, Leaves, Level, build_arrays, plan_rows


def join(
    check: Checks, parts: Sequence[Arrays], full_depth: int, capacity: Capacity | None
) -> Arrays:
    """One batch of all the parts' clouds, and of the empty ones that fill a capacity up."""
    for part in parts:
        _check_is_grown(check, part, full_depth)
    leaves = [_real_leaves(part) for part in parts]
    depth, clouds = len(parts[0].levels) - 1, sum(map(_number_of_clouds, parts))
    if capacity is not None and capacity.batch_size > clouds:
        no_points, no_ids = np.empty((0, 3), np.float32), np.empty(0, np.int32)
        filling = Clouds(no_points, no_ids, capacity.batch_size - clouds)
        parts = [*parts, build_arrays(check, filling, depth, full_depth, None)]

    # Each of these ends in (depth + 1, 2): by depth, for all nodes and for the non-empty ones.
    counts = np.stack([part.counts for part in parts]).astype(np.int64)
    starts, totals = np.cumsum(counts, 0) - counts, counts.sum(0)
    rows, nonempty = plan_rows(check, totals, full_depth, capacity)

    is_light = any(part.levels[0].neighbors is None for part in parts)
    levels = []
    for index in range(depth + 1):
        level = Level.allocate(rows[index], nonempty[index])
        if is_light:
            level = level._replace(neighbors=None)
        for part, own_starts in zip(parts, starts, strict=True):
            first_cloud = own_starts[0, 0]
            _copy(part.levels[index], level, part.counts[index], own_starts[index], first_cloud)
        _mark_padding(level, *totals[index])
        levels.append(level)

    margins = (0, nonempty[-1] - totals[-1, 1]), (0, 0)
    joined = jax.tree.map(lambda *values: np.pad(np.concatenate(values), margins), *leaves)
    return Arrays(totals.astype(np.int32), tuple(levels), joined)


def _number_of_clouds(part: Arrays) -> int:
    """Depth 0 has one node for each."""
    return int(part.counts[0, 0])


def _check_is_grown(check: Checks, part: Arrays, full_depth: int) -> None:
    nodes, nonempty = part.counts.T.tolist()
    if all_rows(full_depth, _number_of_clouds(part), nonempty) != nodes:
        check.refuse("an octree", "be grown down to its depth", "one that `split` is not done with")


def _real_leaves(part: Arrays) -> Leaves:
    count = part.counts[-1, 1]
    return jax.tree.map(lambda values: values[:count], part.leaves)


def _mark_padding(level: Level, nodes: int, nonempty: int) -> None:
    level.cells[nodes:] = -1
    level.children[nodes:] = -1
    level.nonempty_rows[nonempty:] = -1
    level.nonempty_neighbors[nonempty:] = -1
    if level.neighbors is not None:
        level.neighbors[nodes:] = -1


def _copy(
    source: Level, target: Level, counts: np.ndarray, starts: np.ndarray, first_cloud: int
) -> None:
    """`counts` and `starts` are pairs: among all nodes, and among the non-empty ones."""
    (nodes, nonempty), (row, rank) = counts, starts

    def shifted(entries: np.ndarray, shift: int) -> np.ndarray:
        return np.where(entries < 0, entries, entries + np.int32(shift)) if shift else entries

    rows, ranks = slice(row, row + nodes), slice(rank, rank + nonempty)
    target.cells[rows] = source.cells[:nodes] + np.array([0, 0, 0, first_cloud], np.int32)
    target.children[rows] = shifted(source.children[:nodes], rank)
    target.nonempty_rows[ranks] = source.nonempty_rows[:nonempty] + row
    target.nonempty_neighbors[ranks] = shifted(source.nonempty_neighbors[:nonempty], rank)
    if target.neighbors is not None:
        target.neighbors[rows] = shifted(source.neighbors[:nodes], row)
