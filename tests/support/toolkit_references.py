"""The toolkit's linear maps as dense matrices, made by looking cells up by their coordinates."""

import functools
import itertools

import numpy as np

from jax_ops import octree
from tests.support.arrays import f64
from tests.support.octrees import clouds, table_from_cells

ODD_QUERIES = [[1, 1, 1, 0], [-1, -1, -1, 2], [1.01, 0, 0, 0], [0, -1e30, 0, 0], [0, 0, 0, 1]]
ODD_QUERIES += [[0, 0, 0, -1], [0, 0, 0, 3], [0, 0, 0, 3e9], [np.nan, 0, 0, 0], [0, np.inf, 0, 0]]
QUERIES = np.float32(
    [*octree.pad_points(clouds(0), 38), *octree.pad_points(clouds(5), 37), *ODD_QUERIES]
)
LEAST = {"linear": 1e-12, "nearest": None}


def cells(tree, depth, nonempty):
    found = np.column_stack([tree.coords(depth, nonempty), tree.batch_id(depth, nonempty)])
    return [tuple(cell) if cell[3] >= 0 else None for cell in found.tolist()]


def matrix(tree, depth, nonempty, targets, least=None):
    """A row for each target's {cell: weight}. With `least`, those that exist are averaged."""
    rows = {cell: row for row, cell in enumerate(cells(tree, depth, nonempty)) if cell}
    weights = np.zeros((len(targets), tree.num_rows(depth, nonempty)))
    for index, target in enumerate(targets):
        for cell in target.keys() & rows.keys():
            weights[index, rows[cell]] = target[cell]
    return weights if least is None else weights / (weights.sum(1, keepdims=True) + least)


def around(query, depth, method):
    if not (np.isfinite(query).all() and np.abs(query[:3]).max() < 9 and query[3] >= 0):
        return {}
    scaled, cloud = f64((query[:3] + 1) * 2.0 ** (depth - 1)), int(query[3])
    if method == "nearest":
        cell = np.minimum(np.floor(scaled), 2**depth - 1)
        return {(*cell, cloud): 1} if np.abs(query[:3]).max() <= 1 else {}
    corners = np.floor(scaled - 0.5) + np.array([*itertools.product([0, 1], repeat=3)])
    return {(*cell, cloud): np.prod(1 - np.abs(cell + 0.5 - scaled)) for cell in corners}


def table_matrix(tree, depth, nonempty, extents, stride):
    table, live = table_from_cells(tree, depth, extents, stride, nonempty)
    if stride == 2 and not nonempty:
        table = np.pad(
            table[live],
            ((0, tree.num_rows(depth - 1, True) - live.sum()), (0, 0)),
            constant_values=-1,
        )
    return f64(table[..., None] == np.arange(tree.num_rows(depth, nonempty)))


def averaged(extents, stride, *place):
    sums = table_matrix(*place, extents, stride).sum(1)
    return sums / (sums.sum(1, keepdims=True) + 1e-8)


def interpolated(method, tree, depth, nonempty):
    return matrix(tree, depth, nonempty, [around(q, depth, method) for q in QUERIES], LEAST[method])


def upsampled(method, tree, depth, nonempty):
    centres = [
        np.float32([*((np.array(cell[:3]) + 0.5) / 2**depth - 1), cell[3]] if cell else [-1] * 4)
        for cell in cells(tree, depth + 1, nonempty)
    ]
    return matrix(tree, depth, nonempty, [around(q, depth, method) for q in centres], LEAST[method])


def voxels(tree, depth, nonempty):
    shape = tree.batch_size, *[2**depth] * 3
    targets = [{(x, y, z, cloud): 1} for cloud, x, y, z in np.ndindex(shape)]
    return matrix(tree, depth, nonempty, targets).reshape(*shape, -1)


def cloud_means(tree, depth, nonempty):
    member = f64(np.arange(tree.batch_size)[:, None] == tree.batch_id(depth, nonempty))
    return member / np.maximum(member.sum(1, keepdims=True), 1)


def repadded(tree, depth, nonempty):
    return matrix(tree, depth, nonempty, [{cell: 1} for cell in cells(tree, depth, not nonempty)])


def repad(x, tree, depth, nonempty):
    return (octree.pad if nonempty else octree.depad)(x, tree, depth)


def pool_and_unpool(x, tree, depth, nonempty):
    y, indices = octree.max_pool(x, tree, depth, return_indices=True, nonempty=nonempty)
    return octree.max_unpool(y, tree, depth - 1, indices=indices, nonempty=nonempty)


partial = functools.partial
LINEAR = {
    "pad": (repad, repadded),
    "global_pool": (octree.global_pool, cloud_means),
    "avg_pool": (octree.avg_pool, partial(averaged, (2, 2, 2), 2)),
    "avg_pool-331": (
        partial(octree.avg_pool, kernel_size=(3, 3, 1), stride=1),
        partial(averaged, (3, 3, 1), 1),
    ),
    "to_columns": (
        partial(octree.to_columns, stride=2),
        partial(table_matrix, extents=(3, 3, 3), stride=2),
    ),
    "to_voxels": (octree.to_voxels, voxels),
    **{
        f"{op.func.__name__}-{method}": (partial(op, method=method), partial(reference, method))
        for method in ("linear", "nearest")
        for op, reference in (
            (partial(octree.interpolate, points=QUERIES), interpolated),
            (partial(octree.upsample), upsampled),
        )
    },
}
ALL = {name: op for name, (op, _) in LINEAR.items()} | {"max_pool": pool_and_unpool}
