"""Joins the arrays of octrees on the host, and pads them to a capacity."""

from collections.abc import Sequence

import jax
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops.octree._tree.capacity import Capacity, all_rows
from jax_ops.octree._tree.levels import Arrays, Clouds, Level, build_arrays, plan_rows


def join(
    check: Checks, parts: Sequence[Arrays], full_depth: int, capacity: Capacity | None
) -> Arrays:
    """One batch of all the parts' clouds, and of the empty ones that fill a capacity up."""
    depth, clouds = len(parts[0].levels) - 1, sum(int(part.counts[0, 0]) for part in parts)
    for counts, _, _ in parts:
        if all_rows(full_depth, int(counts[0, 0]), counts[:, 1].tolist()) != counts[:, 0].tolist():
            check.refuse(
                "an octree", "be grown down to its depth", "one that `split` is not done with"
            )
    leaves = [
        jax.tree.map(lambda values, count=counts[-1, 1]: values[:count], own)
        for counts, _, own in parts
    ]
    if capacity is not None and capacity.batch_size > clouds:
        nothing = np.empty((0, 3), np.float32), np.empty(0, np.int32)
        filling = Clouds(*nothing, capacity.batch_size - clouds)
        parts = [*parts, build_arrays(check, filling, depth, full_depth, None)]
    each = np.stack([part.counts for part in parts]).astype(np.int64)
    starts, totals = np.cumsum(each, 0) - each, each.sum(0)
    rows, nonempty = plan_rows(check, totals, full_depth, capacity)

    levels = tuple(map(Level.allocate, rows, nonempty))
    if any(part.levels[0].neighbors is None for part in parts):
        levels = tuple(level._replace(neighbors=None) for level in levels)
    for arrays, (real_rows, real_nonempty) in zip(levels, totals, strict=True):
        for array, real in zip(arrays, [real_rows] * 3 + [real_nonempty] * 2, strict=True):
            if array is not None:
                array[real:] = -1
    for part, own_starts in zip(parts, starts, strict=True):
        for level, (source, target) in enumerate(zip(part.levels, levels, strict=True)):
            _copy(source, target, part.counts[level], own_starts[level], own_starts[0, 0])
    margins = (0, nonempty[-1] - totals[-1, 1]), (0, 0)
    joined = jax.tree.map(lambda *values: np.pad(np.concatenate(values), margins), *leaves)
    return Arrays(totals.astype(np.int32), levels, joined)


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
