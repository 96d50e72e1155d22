"""Small octrees that many tests use, and their tables by brute force."""

import functools
import itertools

import jax
import numpy as np

from jax_ops import build_octree
from jax_ops.octree import plan_capacity
from tests.support.arrays import assert_equal


def clouds(seed):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, (count, 3)) ** 3 for count in (25, 0, 12)]


PADDED = plan_capacity([build_octree(clouds(seed), 3, 1) for seed in range(4)], 1.3)
TREE = build_octree(clouds(0), 3, 1, capacity=PADDED)
FULL = build_octree([[], [], []], 3, 3)


@functools.cache
def table_from_cells(tree, fine, extents, stride, nonempty):
    """Looks every neighbour up by its coordinates. Also gives the rows that have a result."""

    def cells(depth):
        return np.column_stack([tree.coords(depth, nonempty), tree.batch_id(depth, nonempty)])

    rows = {tuple(cell): row for row, cell in enumerate(cells(fine)) if cell[3] >= 0}
    offsets = list(itertools.product(*(np.arange(n) - (n - 1) // 2 for n in extents), [0]))
    centres = cells(fine - stride + 1)
    live = centres[:, 3] >= 0 if stride == 1 or nonempty else tree.children(fine - 1) >= 0
    table = [
        [rows.get(tuple(cell * [stride, stride, stride, 1] + step), -1) for step in offsets]
        for cell in centres
    ]
    return np.where(live[:, None], np.int32(table).reshape(-1, len(offsets)), -1), live


POINTS = np.float32(
    [[-1, -1, -1], [1, 1, 1], [0.3, -0.2, 0.9], [0.3, -0.2, 0.9], [0.31, -0.2, 0.9]]
)


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(assert_equal, found, expected)
