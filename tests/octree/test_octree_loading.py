"""What a data loader does with octrees: voxels, augmentation, merging and light trees."""

import itertools
import pickle

import jax
import numpy as np
import pytest

from jax_ops import build_octree, octree
from jax_ops.octree import augment
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.data import DATA
from tests.support.octrees import PADDED, POINTS, TREE, assert_same_tree, clouds, table_from_cells
from tests.support.outside import peer


@pytest.mark.parametrize(("highest", "depth"), [(1, 1), (31, 5), (32, 6), (65535, 16)])
def test_voxels_become_the_finest_cells(highest, depth, rng):
    coords = np.concatenate([rng.integers(highest, size=(50, 3)), [[highest, 0, 0]] * 2])
    features = normal(rng, (52, 2))
    tree = octree.build_from_voxels(coords, features=features)
    assert tree.depth == depth
    cells, means = tree.coords(depth, True), tree.input_features("F", True)
    assert sorted(map(tuple, cells)) == sorted(set(map(tuple, coords)))
    assert_close(means, [features[(coords == cell).all(1)].mean(0) for cell in cells])


SMALL, LARGE = [[0, 0, 0], [1, 0, 0], [3, 2, 0], [3, 3, 1]], [[0, 0, 0], [40, 9, 9]]


def test_a_cloud_of_voxels_does_not_depend_on_its_batch_mates(rng, quick_compiles):
    same, halve = normal(rng, (27, 1, 1)), normal(rng, (8, 1, 1))

    def first_cloud(batch):
        tree = octree.build_from_voxels(batch)
        x, found = np.ones((tree.num_rows(tree.depth, True), 1), np.float32), []
        for depth in (tree.depth, tree.depth - 1):
            x = octree.octree_conv(x, halve, tree, depth, kernel_size=2, stride=2, nonempty=True)
            x = octree.octree_conv(x + 1, same, tree, depth - 1, nonempty=True)
            found.append(np.asarray(x)[tree.batch_id(depth - 1, True) == 0])
        return np.concatenate(found)

    assert_close(first_cloud([SMALL, [], LARGE]), first_cloud([SMALL]))


def test_what_a_larger_batch_mate_would_change_asks_for_the_depth():
    def uses(tree):
        x, point = np.ones((tree.num_rows(4), 1), np.float32), np.zeros((1, 4), np.float32)
        yield lambda: tree.input_features("LP")
        yield lambda: octree.locate(tree, 6, point)
        yield lambda: octree.global_pool(x, tree, 4)  # Alone, the small cloud has one node there.

    tree = octree.build_from_voxels([SMALL, LARGE])
    for copy in (tree, pickle.loads(pickle.dumps(tree)), octree.merge([tree, tree])):
        for use in uses(copy):
            with pytest.raises(ValueError, match=r"batch mates.*Give build_from_voxels a depth"):
                use()
    with pytest.raises(ValueError, match=r"^build_from_voxels: .*full_depth=2 .*batch mates"):
        octree.build_from_voxels([SMALL, LARGE], full_depth=2)
    fixed = octree.build_from_voxels([SMALL, LARGE], 6), octree.build_from_voxels([LARGE, []])
    for own in fixed:
        assert all(len(use()) for use in uses(own))


def test_voxels_take_both_depths_from_a_capacity():
    tree = octree.build_from_voxels(SMALL, capacity=PADDED)
    assert (tree.depth, tree.full_depth) == (3, 1)


def test_merging_is_building_together():
    batch = [*clouds(0), *clouds(1)]

    def build(own, **options):
        return build_octree(own, 3, 1, normals=own, features=own, **options)

    parts = [build(batch[:3], capacity=PADDED), build(batch[3:4]), jax.device_put(build(batch[4:]))]
    assert_same_tree(octree.merge(iter(parts)), build(batch))
    roomy = octree.plan_capacity([build([*batch, batch[0]])])
    assert_same_tree(octree.merge(parts, capacity=roomy), build(batch, capacity=roomy))
    light = [part.lighten() for part in parts]
    assert_same_tree(octree.merge(light, capacity=roomy), build(batch, capacity=roomy).lighten())
    with pytest.raises(octree.CapacityError, match=r"^merge: depth 0 needs 6 clouds"):
        octree.merge(parts, capacity=PADDED)


@pytest.mark.parametrize(
    "extents", [(3, 3, 3), (2, 2, 2), (5, 5, 5), (7, 7, 7), (1, 7, 2)], ids=str
)
def test_the_tables_of_whole_and_light_trees(extents, quick_compiles):
    options = [*itertools.product([1, 2, 3], [1, 2], [False, True])]

    def tables(tree):
        return [tree.neighbors(depth, extents, *rest) for depth, *rest in options]

    for found in (tables(TREE), tables(TREE.lighten()), jax.jit(tables)(TREE.lighten())):
        for table, (depth, stride, nonempty) in zip(found, options, strict=True):
            expected, live = table_from_cells(TREE, depth, extents, stride, nonempty)
            assert_equal(table[: live.sum()], expected[live])
            assert (table[live.sum() :] == -1).all() and table.dtype == np.int32


def test_a_light_tree_of_a_sparse_scan_is_a_third_of_the_size(rng):
    tree = build_octree(rng.uniform(-1, 1, (2000, 3)), 9)
    assert len(pickle.dumps(tree.lighten())) < len(pickle.dumps(tree)) / 3


def test_a_light_tree_pickles():
    tree = build_octree([POINTS, POINTS[:2]], 3, 1, normals=[POINTS, POINTS[:2]]).lighten()
    for stored in (pickle.dumps(tree), (DATA / "octree_format_2.pickle").read_bytes()):
        assert_same_tree(pickle.loads(stored), tree)


@pytest.mark.parametrize(
    ("name", "argument"),
    [("rotate", [0.3, -1.1, 2.0]), ("scale", [0.5, 1, 1.5]), ("scale", [2.0] * 3), ("flip", "xz")],
)
def test_the_augmentations_are_ocnns(name, argument, rng):
    points, normals, torch = normal(rng, (20, 3)), normal(rng, (20, 3)), peer("torch")
    found = getattr(augment, name)(points, argument, normals)
    theirs = peer("ocnn").octree.Points(torch.tensor(points), torch.tensor(normals))
    getattr(theirs, name)(argument if name == "flip" else torch.tensor(argument))
    assert_close(found[0], theirs.points)
    assert_close(found[1], theirs.normals)
    for axis in ("y", "xyz"):
        expected = theirs[:]
        expected.orient_normal(axis)
        assert_close(augment.orient_normals(found[1], axis), expected.normals)
    assert_equal(augment.inside_cube(found[0], 0.01), theirs.clip())


def test_distortion_covers_its_ranges(rng):
    def frames(**options):
        """Where the origin goes, and the three unit vectors from there."""
        moved = np.array([augment.distort(rng, np.eye(4, 3), **options)[0] for _ in range(200)])
        return moved[:, 3], moved[:, :3] - moved[:, 3:]

    turned = frames(angle=[0, 0, 100], interval=45)[1][:, 0]
    degrees = np.degrees(np.arctan2(turned[:, 1], turned[:, 0]))
    assert set(degrees.round()) == {-90, -45, 0, 45, 90}
    origins, axes = frames(jitter=0.5, flips=[1, 0, 0.5])
    assert 0.49 < -origins.min() < 0.5 and 0.49 < origins.max() < 0.5
    assert {tuple(own.diagonal().round()) for own in axes} == {(-1, 1, 1), (-1, 1, -1)}
    for uniform in (False, True):
        factors = frames(stretch=0.25, uniform=uniform)[1].diagonal(0, 1, 2)
        assert 0.75 < factors.min() < 0.77 and 1.23 < factors.max() < 1.25
        assert np.ptp(factors, axis=1).any() != uniform


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build_octree([[3, 0, 9]], 4), "build_octree: points must .*build_from_voxels"),
        (lambda: octree.build_from_voxels([[-1, 0, 0]]), "build_from_voxels: coords must be whole"),
        (lambda: octree.build_from_voxels(POINTS**2), "build_from_voxels: coords must be whole"),
        (lambda: octree.build_from_voxels([[8, 0, 0]], 3), "build_from_voxels: .*below 8 at depth"),
        (lambda: octree.build_from_voxels([[2**16, 0, 0]]), "build_from_voxels: .*below 65536"),
        (lambda: octree.merge([TREE, build_octree(POINTS, 3)]), "merge: octrees must share"),
        (lambda: octree.stack([TREE, TREE.lighten()]), "stack: .*being light"),
        (lambda: augment.rotate(POINTS, [1, 2]), "rotate: angles must be one finite number"),
        (lambda: augment.scale(POINTS, 0), "scale: factors must be positive"),
        (lambda: augment.flip(POINTS, "w"), "flip: axes must be made of"),
        (lambda: augment.distort(0, POINTS), "distort: rng must be a numpy.random.Generator"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
