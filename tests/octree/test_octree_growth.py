"""Octrees that are built, searched and grown under `jit`. test_random_trees.py has more cases."""

import functools
import pathlib

import jax
import numpy as np
import pytest

from jax_ops import build_octree, dropout_mask, export_checks, octree
from jax_ops.octree import Capacity
from tests.octree.brute_force import (
    assert_tree_of_points,
    cells_of,
    rows_by_cell,
)
from tests.octree.with_ocnn import assert_ocnns_tree
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.data import load
from tests.support.octrees import PADDED, TREE, assert_same_tree, clouds
from tests.support.outside import peer
from tests.support.sharding import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_whole_step_from_points_needs_no_64_bits_and_no_host():
    def generate(points):
        tree, dropped = octree.build_in_jit(points, PADDED)
        grown, _ = octree.split(octree.full_octree(PADDED), 1, tree.children(1) >= 0)
        x = octree.align(tree.children(2), tree, 2, onto=grown)
        return x, octree.locate(tree, 3, points), dropped

    points = octree.pad_points(clouds(0), 40)
    platforms = ["cpu", "cuda", "tpu"]
    export = jax.export.export(
        jax.jit(generate), platforms=platforms, disabled_checks=export_checks()
    )
    program = export(points)
    assert "callback" not in program.mlir_module()
    x, rows, dropped = program.call(points)
    assert_equal(x[: TREE.num_nodes(2)], TREE.children(2)[: TREE.num_nodes(2)])
    assert dropped == 0 and (TREE.children(3)[rows[:37]] >= 0).all() and (rows[37:] == -1).all()


def test_the_features_of_a_tree_built_under_jit_have_gradients(rng):
    points, features = octree.pad_points(clouds(0), 40), normal(rng, (40, 2))
    weights = normal(rng, (PADDED.nonempty[3], 2))

    def loss(features):
        tree, _ = octree.build_in_jit(points, PADDED, features=features)
        return (tree.input_features("F", nonempty=True) * weights).sum()

    rows = np.asarray(octree.locate(TREE, 3, points[:37], nonempty=True))
    expected = weights[rows] / np.bincount(rows)[rows, None]
    assert_close(jax.grad(loss)(features), np.pad(expected, ((0, 3), (0, 0))))


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.one_in(3)
def test_a_batch_for_each_device(kind):
    def run(points):
        tree, dropped = octree.build_in_jit(points, PADDED)
        grown, lost = octree.split(
            octree.full_octree(PADDED), 1, tree.coords(1)[:, 0], overflow="drop"
        )
        x = octree.drop_path(jax.random.key(0), tree.input_features("L"), tree, 3, 0.5)
        cells = jax.numpy.column_stack([grown.coords(2), grown.batch_id(2)])
        found = octree.search(tree, 2, cells), octree.locate(tree, 3, points)
        return (
            tree,
            dropped,
            grown,
            lost,
            x,
            octree.align(tree.coords(2), tree, 2, onto=grown),
            found,
        )

    points = np.stack([octree.pad_points(clouds(seed), 40) for seed in range(4)])
    expected = jax.tree.map(lambda *each: np.stack(each), *map(jax.jit(run), points))
    with jax.set_mesh(mesh_of("Explicit" if kind == "Explicit" else "Auto")):
        mapped = jax.vmap(run)
        mapped = (
            jax.shard_map(mapped, out_specs=jax.P("a"), in_specs=jax.P("a"))
            if kind == "Manual"
            else mapped
        )
        found = jax.jit(mapped)(jax.device_put(points, jax.P("a")))
    assert_tree_of_points(found, expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_one_batch_whose_points_are_sharded(kind):
    points = octree.pad_points(clouds(0), 40)
    expected = octree.locate(TREE, 3, points)
    with jax.set_mesh(mesh_of(kind)):
        sharded = jax.device_put(points, jax.P("a"))
        assert_tree_of_points(octree.build_in_jit(sharded, PADDED)[0], TREE)
        assert_equal(octree.locate(TREE, 3, sharded), expected)


def test_grown_trees_are_ocnns_row_for_row(rng):
    ocnn, torch = peer("ocnn"), peer("torch")
    ours = octree.full_octree(Capacity(5, 2, 2, (2, 16, 128, 250, 600, 1500)))
    theirs = ocnn.octree.init_octree(5, 2, 2)
    for depth in range(2, 6):
        marks = rng.random(ours.num_rows(depth)) < 0.3
        ours, dropped = jax.device_get(octree.split(ours, depth, marks))
        theirs.octree_split(torch.tensor(marks[: theirs.nnum[depth]]).int(), depth)
        if depth < 5:
            theirs.octree_grow(depth + 1)
        assert dropped == 0
    assert_ocnns_tree(ours, theirs)


def test_the_data_of_ocnns_own_tests(external_data):
    def recording(name):
        return load(pathlib.Path(external_data, "ocnn", f"{name}.npz"))

    def check(tree, data):
        assert np.concatenate([*map(tree.keys, range(7))]).tolist() == data["key"].tolist()
        assert_equal(np.concatenate([*map(tree.children, range(7))]), data["child"])
        # The recordings measure D in half diagonals of a cell.
        features = tree.input_features("ND", True) / [1, 1, 1, np.sqrt(3) / 2]
        # They add up float32 coordinates of up to 64, whose spacing is 7.6e-6.
        np.testing.assert_allclose(features, data["feature"], atol=2e-5)

    shapes = [recording(f"test_00{number}") for number in range(1, 6)]
    trees = [build_octree(own["points"], 6, 3, normals=own["normals"]) for own in shapes]
    for tree, data in zip(trees, shapes, strict=True):
        check(tree, data)
    merged, batch = octree.merge(trees[3:]), recording("batch_45")
    normals = np.concatenate([own["normals"] for own in shapes[3:]])
    points = octree.pad_points([own["points"] for own in shapes[3:]], len(normals))
    in_jit, _ = octree.build_in_jit(points, octree.plan_capacity([merged], 1), normals=normals)
    cells = recording("search_key")
    for tree in (merged, jax.device_get(in_jit)):
        check(tree, batch)
        assert_equal(np.concatenate([*map(tree.neighbors, range(1, 7))]), batch["neigh"])
        assert_equal(octree.search(tree, 5, cells["xyzb"]), cells["idx"])
        assert_equal(octree.search(tree, 5, cells["xyzb"], nonempty=True), cells["idx_ne"])


@pytest.mark.parametrize("nonempty", [False, True])
def test_aligning_and_its_gradient(nonempty, rng):
    onto, rows = build_octree(clouds(1), 4, 0), rows_by_cell(TREE, 3, nonempty)
    sources = np.array([rows.get(tuple(cell), -1) for cell in cells_of(onto, 3, nonempty).tolist()])
    matrix = np.float32(sources[:, None] == np.arange(TREE.num_rows(3, nonempty)))
    x, dy = normal(rng, (matrix.shape[1], 2)), normal(rng, (len(matrix), 2))
    align = functools.partial(octree.align, octree=TREE, depth=3, onto=onto, nonempty=nonempty)
    y, vjp = jax.vjp(align, x)
    assert 0 < matrix.sum() < len(matrix)
    assert_equal(y, matrix @ x)
    assert_equal(vjp(dy)[0], matrix.T @ dy)


def test_drop_path_draws_once_for_each_cloud(rng):
    tree, key = build_octree(list(rng.uniform(-1, 1, (9, 4, 3))), 3), jax.random.key(1)
    tree = tree.with_capacity(octree.plan_capacity([tree]))
    x, kept = normal(rng, (tree.num_rows(3), 2)), np.asarray(dropout_mask(key, (9,), 0.5))
    expected = 2 * x * (kept[tree.batch_id(3)] & tree.mask(3))[:, None]
    x[~tree.mask(3)] = np.nan
    assert 0 < kept.sum() < 9
    assert_equal(octree.drop_path(key, x, tree, 3, 0.5), expected)


def test_upsampling_writes_nothing_below_a_depth_that_is_not_split():
    tree = octree.full_octree(PADDED)
    assert not octree.upsample(np.ones((tree.num_rows(1), 2), np.float32), tree, 1).any()


def test_a_light_tree_grows_as_a_whole_one_does():
    marks = TREE.children(2) % 2 == 0
    assert_same_tree(
        octree.split(TREE.lighten(), 2, marks)[0], octree.split(TREE, 2, marks)[0].lighten()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: octree.search(TREE, 3, np.zeros((2, 4))), "search: cells must have an integer"),
        (lambda: octree.search(TREE, 4, [[0] * 4]), "search: depth must be from 0 to 3"),
        (lambda: octree.locate(TREE, 3, np.zeros((2, 3))), "locate: points must have shape"),
        (lambda: octree.split(TREE, 0, [1, 1, 1]), "split: depth must be from 1 to 3"),
        (lambda: octree.split(TREE, 3, TREE.mask(3, True)), "split: scores must have shape"),
        (lambda: octree.split(TREE, 3, TREE.mask(3), overflow=True), "split: overflow must be one"),
        (lambda: octree.full_octree(TREE), "full_octree: capacity must be a Capacity"),
        (lambda: octree.full_octree(Capacity(1, 1, 1, (1, 7))), "full_octree: depth 1 needs 8"),
        (lambda: octree.build_in_jit(np.zeros((2, 4)), PADDED, normals=np.zeros((3, 3))),
         "build_in_jit: normals must have shape"),
        (lambda: octree.align(TREE.mask(3), TREE, 3, onto=build_octree([], 2)),
         "align: onto must reach depth 3"),
        (lambda: octree.merge([octree.full_octree(PADDED)]), "merge: an octree must be grown"),
    ],
)  # fmt: skip
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
