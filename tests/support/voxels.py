"""Voxel grids by brute force, cell by cell, and random ones."""

import itertools

import numpy as np


def random_indices(rng, shape, clouds, rows, padding=0):
    """In any order, with the padding among them."""
    cells = rng.choice(clouds * np.prod(shape), rows - padding, replace=False)
    real = np.column_stack(np.unravel_index(cells, (clouds, *shape)))
    return np.int32(rng.permutation(np.pad(real, [(0, padding), (0, 0)], constant_values=-1)))


def random_sizes(rng):
    """The kernel's size, the stride, the padding and the dilation."""
    limits = (1, 5), (1, 4), (0, 3), (1, 3)
    return [tuple(rng.integers(*own, 3).tolist()) for own in limits]


def _triples(sizes):
    return [np.broadcast_to(size, 3).astype(np.int64) for size in sizes]


def coarse_shape(shape, sizes):
    taps, stride, padding, dilation = _triples(sizes)
    return tuple(((shape + 2 * padding - dilation * (taps - 1) - 1) // stride + 1).tolist())


def _reached(row, sizes, from_fine):
    """For each tap, the cell of the other grid, or None."""
    taps, stride, padding, dilation = _triples(sizes)
    for tap in itertools.product(*map(range, taps)):
        offset = dilation * tap - padding
        place, rest = (
            divmod(row[1:] - offset, stride) if from_fine else (row[1:] * stride + offset, 0)
        )
        yield None if row[0] < 0 or np.any(rest) else (int(row[0]), *place.tolist())


def coarse_indices(indices, shape, sizes):
    extents = np.array(coarse_shape(shape, sizes))
    cells = {cell for row in indices for cell in _reached(row, sizes, from_fine=True) if cell}
    inside = [cell for cell in cells if min(cell) >= 0 and (cell[1:] < extents).all()]
    return np.int32(sorted(inside)).reshape(-1, 4)


def table(source, target, sizes, inverse=False):
    rows = {tuple(cell): row for row, cell in enumerate(source.tolist()) if cell[0] >= 0}
    found = [[rows.get(cell, -1) for cell in _reached(row, sizes, inverse)] for row in target]
    return np.int32(found).reshape(len(target), _triples(sizes)[0].prod())


def with_capacity(indices, capacity):
    return np.pad(indices, [(0, capacity), (0, 0)], constant_values=-1)[:capacity]
