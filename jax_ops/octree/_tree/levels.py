"""The arrays of an octree, and the call to the native builder that fills them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._core.ffi.backends import host
from jax_ops.octree._tree.capacity import Capacity, CapacityError, all_rows, check_row_limit


class Level(NamedTuple):
    """The int32 arrays of one depth, with -1 on padding. csrc/octree/builder.h has their order."""

    cells: Any  # (rows, 4): x, y, z and the batch id.
    children: Any  # (rows,)
    neighbors: Any  # (rows, 27), or None in a light tree.
    nonempty_rows: Any  # (non-empty rows,): where each is among all rows.
    nonempty_neighbors: Any  # (non-empty rows, 27)

    @staticmethod
    def shapes(rows: int, nonempty: int) -> tuple[tuple[int, ...], ...]:
        return (rows, 4), (rows,), (rows, 27), (nonempty,), (nonempty, 27)

    @classmethod
    def allocate(cls, rows: int, nonempty: int) -> "Level":
        return cls(*(np.empty(shape, np.int32) for shape in cls.shapes(rows, nonempty)))


class Leaves(NamedTuple):
    """What the points give each non-empty node of the finest depth; 0 on padding."""

    offsets: Any  # The mean point, from the cell's centre, in cells.
    normals: Any | None
    features: Any | None


class Arrays(NamedTuple):
    """All that an octree holds."""

    counts: Any  # (depth + 1, 2): the real nodes, all and non-empty.
    levels: tuple[Level, ...]
    leaves: Leaves


class Clouds(NamedTuple):
    """A batch of checked points, as contiguous arrays."""

    points: np.ndarray
    ids: np.ndarray  # Each point's cloud.
    batch_size: int
    normals: np.ndarray | None = None
    features: np.ndarray | None = None


def build_arrays(
    check: Checks, clouds: Clouds, depth: int, full_depth: int, capacity: Capacity | None
) -> Arrays:
    check_row_limit(check, [clouds.batch_size * 8**level for level in range(full_depth + 1)])
    builder = host.OctreeBuilder(clouds.points, clouds.ids, depth, full_depth, clouds.batch_size)
    counts = [(builder.nodes(level), builder.nonempty_nodes(level)) for level in range(depth + 1)]
    rows, nonempty = plan_rows(check, counts, full_depth, capacity)
    levels = tuple(map(Level.allocate, rows, nonempty))
    builder.fill(levels)

    def mean(values: np.ndarray | None, normalise: bool) -> np.ndarray | None:
        if values is None:
            return None
        means = np.empty((nonempty[-1], values.shape[1]), np.float32)
        builder.mean_values(values, values.shape[1], normalise, means)
        return means

    offsets = np.empty((nonempty[-1], 3), np.float32)
    builder.mean_offsets(offsets)
    leaves = Leaves(offsets, mean(clouds.normals, True), mean(clouds.features, False))
    return Arrays(np.array(counts, np.int32), levels, leaves)


def plan_rows(
    check: Checks, counts: Any, full_depth: int, capacity: Capacity | None
) -> tuple[Sequence[int], Sequence[int]]:
    """The rows of all and of non-empty nodes at each depth, for so many real ones."""
    needed = [int(nonempty) for _, nonempty in counts]
    nonempty = needed if capacity is None else _within_capacity(check, needed, capacity)
    rows = all_rows(full_depth, int(counts[0][0]), nonempty)
    check_row_limit(check, rows)
    _check_memory(check, rows, nonempty)
    return rows, nonempty


def _within_capacity(check: Checks, needed: Sequence[int], capacity: Capacity) -> Sequence[int]:
    for level, (need, room) in enumerate(zip(needed, capacity.nonempty, strict=True)):
        if need > room:
            raise CapacityError(
                f"{check.op}: depth {level} needs {need} non-empty rows, but the capacity is {room}"
            )
    return capacity.nonempty


def _check_memory(check: Checks, rows: Sequence[int], nonempty: Sequence[int]) -> None:
    # The system may grant more than it has, and then kill the process that fills it.
    needed = 4 * (32 * sum(rows) + 28 * sum(nonempty))
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        expected = f"give an octree that fits in the machine's {present / 1e9:.0f} GB"
        check.refuse("depth, full_depth and capacity", expected, f"one of {needed / 1e9:.0f} GB")
