"""Checks of building, searching and growing a tree, against sets of cells in plain Python."""

import itertools

import jax
import numpy as np
import pytest

from jax_ops import build_octree, octree
from tests.support.arrays import assert_equal


def check_against_sets_of_cells(points, ids, depth, full_depth, batch_size):
    tree = build_octree(points, depth, full_depth, batch_id=ids, batch_size=batch_size)
    finest = np.minimum(np.floor((points + 1) * 2 ** (depth - 1)), 2**depth - 1).astype(int)

    def key(cell):
        bits = zip(*(f"{axis:016b}" for axis in cell[1:]), strict=True)
        return cell[0] << 48 | int("".join(itertools.chain(*bits)), 2)

    nonempty = []
    for level in range(depth + 1):
        if level <= full_depth:
            nodes = itertools.product(range(batch_size), *[range(2**level)] * 3)
        else:
            octants = list(itertools.product([0, 1], repeat=3))
            nodes = [(b, *map(int, 2 * np.array(c) + o)) for b, *c in nonempty for o in octants]
        nodes = sorted(nodes, key=key)
        occupied = set(map(tuple, np.column_stack([ids, finest >> depth - level]).tolist()))
        nonempty = [node for node in nodes if node in occupied or level < full_depth]
        steps = list(itertools.product([0], *[[-1, 0, 1]] * 3))
        for flag, cells in ((False, nodes), (True, nonempty)):
            rows = {cell: row for row, cell in enumerate(cells)}
            table = [[rows.get(tuple(np.add(cell, step)), -1) for step in steps] for cell in cells]
            assert tree.neighbors(level, nonempty=flag).tolist() == table
            found = np.column_stack([tree.batch_id(level, flag), tree.coords(level, flag)])
            assert found.tolist() == list(map(list, cells))
            assert tree.keys(level, flag).tolist() == list(map(key, cells))
        assert_equal(tree.children(level), [rows.get(node, -1) for node in nodes])


def cells_of(tree, depth, nonempty=False):
    return np.column_stack([tree.coords(depth, nonempty), tree.batch_id(depth, nonempty)])


def rows_by_cell(tree, depth, nonempty):
    cells = cells_of(tree, depth, nonempty).tolist()
    return {tuple(cell): row for row, cell in enumerate(cells) if cell[3] >= 0}


def assert_tree_of_points(found, expected):
    """The tables are equal, and the means of the points close."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


def points_that_fit(batch, capacity):
    """Depth by depth, the points of the nodes beyond the capacity go."""
    for depth in range(capacity.full_depth, capacity.depth + 1):
        tree = build_octree(batch, capacity.depth, capacity.full_depth)
        rows = rows_by_cell(tree, depth, True)

        def rank(point, cloud, depth=depth, rows=rows):
            cell = np.minimum(np.floor((point + 1) * 2 ** (depth - 1)), 2**depth - 1)
            return rows[*map(int, cell), cloud]

        room = capacity.nonempty[depth]
        batch = [own[[rank(p, n) < room for p in own]] for n, own in enumerate(batch)]
    return batch


def check_building(batch, capacity, rng):
    """From shuffled points, among which are padding and four that belong nowhere."""
    strays = [[0, np.nan, 0, 0], [1.001, 0, 0, 0], [0, 0, -np.inf, 1], [0, 0, 0, len(batch)]]
    points = rng.permutation(np.concatenate([octree.pad_points(batch, 80), np.float32(strays)]))
    data = {"normals": points[:, :3] + 2, "features": points[:, :2] * 3}
    tree, dropped = octree.build_in_jit(points, capacity, **data, overflow="drop")
    kept = points_that_fit(batch, capacity)
    data = {"normals": [own + 2 for own in kept], "features": [own[:, :2] * 3 for own in kept]}
    expected = build_octree(kept, capacity.depth, capacity.full_depth, **data, capacity=capacity)
    assert_tree_of_points(tree, expected)
    assert dropped == sum(map(len, batch)) - sum(map(len, kept)) + len(strays)
    return expected


def check_searching(tree, rng):
    for depth, nonempty in itertools.product({tree.full_depth, tree.depth}, [False, True]):
        rows, own = rows_by_cell(tree, depth, nonempty), cells_of(tree, depth, nonempty)
        # Each node, cells beside them, and cells that would be nodes if they wrapped round.
        moved = [own + step * rng.integers(-1, 2, own.shape) for step in (1, 2**depth)]
        cells = np.concatenate([own, *moved])
        expected = [rows.get(tuple(cell), -1) for cell in cells.tolist()]
        assert octree.search(tree, depth, cells, nonempty=nonempty).tolist() == expected
        centres = np.float32(cells)
        centres[:, :3] = (centres[:, :3] + 0.5) * 2.0 ** (1 - depth) - 1
        assert octree.locate(tree, depth, centres, nonempty=nonempty).tolist() == expected


def check_growing(capacity, rng):
    """Against Python's sort, and the host's tree of the cells that were chosen."""
    if capacity.depth == capacity.full_depth:
        tree = build_octree([], capacity.depth, capacity.full_depth, capacity=capacity)
    else:
        tree = octree.full_octree(capacity)
    for depth in range(capacity.full_depth, capacity.depth + 1):
        choices = [[0.0], [1.0], [np.nan, -1, 0, 1, 1, 2, np.inf], [-np.inf] * 9 + [1]]
        scores = np.float32(
            rng.choice(choices[rng.choice(4, p=[0.1, 0.2, 0.5, 0.2])], tree.num_rows(depth))
        )
        wanted = np.flatnonzero(np.asarray(tree.mask(depth)) & (scores > 0))
        best = sorted(wanted, key=lambda row, scores=scores: -scores[row])
        chosen, before = sorted(best[: capacity.nonempty[depth]]), cells_of(tree, depth)
        tree, dropped = jax.device_get(octree.split(tree, depth, scores, overflow="drop"))
        assert dropped == len(wanted) - len(chosen) and tree.num_nodes(depth, True) == len(chosen)
        assert_equal(cells_of(tree, depth, True)[: len(chosen)], before[chosen])
        if depth < capacity.depth:
            assert tree.num_nodes(depth + 1) == 8 * len(chosen)
        for level, nonempty in itertools.product(range(capacity.depth + 1), [False, True]):
            if nonempty and tree.num_nodes(level, True) > tree.num_rows(level, True):
                assert level == depth + 1 and tree.num_nodes(level, True) == 8 * len(chosen)
                with pytest.raises(octree.CapacityError):
                    tree.neighbors(level, nonempty=True)
                continue
            rows, cells = rows_by_cell(tree, level, nonempty), cells_of(tree, level, nonempty)
            around = cells[:, None] + [*itertools.product(*[[-1, 0, 1]] * 3, [0])]
            table = [[rows.get(tuple(cell), -1) for cell in row] for row in around.tolist()]
            assert tree.neighbors(level, nonempty=nonempty).tolist() == table
