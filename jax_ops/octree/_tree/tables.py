"""Tables of neighbours, from those of the parents. It works on NumPy's arrays and on JAX's."""

import itertools
from typing import Any

import numpy as np

from jax_ops._core.checks import AnyArray, Checks
from jax_ops._core.row_moves import gather, module_of

Extents = tuple[int, ...]

CUBE = 3, 3, 3
OCTANTS = np.array([*itertools.product((0, 1), repeat=3)], np.int32)
_OFFSETS = {1: range(1), 2: range(2), 3: range(-1, 2), 5: range(-2, 3), 7: range(-3, 4)}


def parse_kernel(check: Checks, kernel_size: Any, stride: Any) -> tuple[Extents, int]:
    """The kernel's x, y and z extents, and its stride."""
    extents = check.integers("kernel_size", kernel_size, 3, 1)
    if not set(extents) <= set(_OFFSETS):
        check.refuse("kernel_size", "have the extents 1, 2, 3, 5 or 7", repr(kernel_size))
    return extents, check.integer("stride", stride, 1, 2)


def _offsets(extents: Extents) -> np.ndarray:
    """`(taps, 3)`, with z fastest."""
    return np.array([*itertools.product(*(_OFFSETS[extent] for extent in extents))], np.int32)


def _taps(offsets: np.ndarray, extents: Extents) -> np.ndarray:
    """The columns of these offsets in a table of odd extents."""
    x, y, z = np.moveaxis(offsets + np.array(extents, np.int32) // 2, -1, 0)
    return (x * extents[1] + y) * extents[2] + z


def part_of_cube(table: AnyArray, extents: Extents) -> AnyArray:
    """The columns of a 3x3x3 table that a kernel within it has."""
    if extents == CUBE:
        return table
    return module_of(table).take(table, _taps(_offsets(extents), CUBE), axis=-1)


def of_roots(rows: AnyArray, extents: Extents) -> AnyArray:
    """A root fills its cloud's cube, so its only neighbour is itself."""
    is_another_cell = np.any(_offsets(extents)[None], axis=2)
    return module_of(rows).where(is_another_cell, -1, rows[:, None])


def parents_extents(extents: Extents) -> Extents:
    """Of the table that holds the parent of every neighbour."""
    return tuple(5 if extent == 7 else 3 for extent in extents)


def of_children(around_parents: AnyArray, extents: Extents, octants: int = 8) -> AnyArray:
    """The table of the first `octants` children of each non-empty node, among all nodes.

    `around_parents` is the table among the non-empty nodes one depth up, with `parents_extents`.
    """
    taps, octant = _sources(extents)
    xp = module_of(around_parents)
    # Every index is in range, and this mode leaves out the test for it.
    parents = xp.take(around_parents, taps[:octants].ravel(), axis=1, mode="clip")
    rows = xp.maximum(8 * parents + octant[:octants].reshape(1, -1), -1)
    return rows.reshape(octants * len(around_parents), taps.shape[1])


def of_rows(around_parents: AnyArray, extents: Extents, rows: AnyArray) -> AnyArray:
    """Some rows of the table `of_children`, without computing the others."""
    taps, octant = _sources(extents)
    xp = module_of(around_parents, rows)
    own = gather(around_parents, rows >> 3, fill=-1)
    columns, places = gather(taps, rows & 7), gather(octant, rows & 7)
    # One flat lookup fuses with the rest, where `take_along_axis` would store its indices.
    starts = xp.arange(rows.shape[0])[:, None] * own.shape[1]
    parents = xp.take(own.ravel(), starts + columns.astype(starts.dtype), mode="clip")
    # From an empty array, JAX's `take` gives a flat result whatever the shape of the indices.
    return xp.maximum(8 * parents.reshape(places.shape) + places, -1)


def _sources(extents: Extents) -> tuple[np.ndarray, np.ndarray]:
    """For each octant and tap, which of the parent's neighbours holds that cell, and where."""
    cells = OCTANTS[:, None] + _offsets(extents)
    return _taps(cells // 2, parents_extents(extents)), (cells % 2) @ np.array([4, 2, 1], np.int32)
