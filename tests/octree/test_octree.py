"""Building an octree on the host, and its tables, capacities and pickles."""

import dataclasses
import itertools
import os
import pickle
import re
import sys

import jax
import numpy as np
import pytest

from jax_ops import build_octree, export_checks, octree
from jax_ops.octree import (
    Capacity,
    CapacityError,
    bounding_cube,
    normalize_points,
    plan_capacity,
    stack,
)
from tests.octree.brute_force import check_against_sets_of_cells
from tests.support import skips
from tests.support.arrays import assert_close, assert_equal
from tests.support.data import DATA, load, recorded
from tests.support.octrees import POINTS, assert_same_tree
from tests.support.processes import run_python


@pytest.mark.parametrize(**recorded("octree"))
def test_recorded_vectors(path):
    data = load(path)
    options = {key: data[key] for key in ("depth", "full_depth", "normals", "batch_id")}
    tree = build_octree(data["points"], **options)
    assert tree.batch_size == data["batch_size"]
    for depth in range(tree.depth + 1):
        assert tree.num_rows(depth) == tree.num_nodes(depth) == data["nnum"][depth]
        assert (
            tree.num_rows(depth, True) == tree.num_nodes(depth, True) == data["nnum_nempty"][depth]
        )
        assert tree.keys(depth).tolist() == data[f"keys_{depth}"].tolist()
        assert_equal(tree.children(depth), data[f"children_{depth}"])
        if depth:
            assert_equal(tree.neighbors(depth), data[f"neigh_{depth}"])
    assert_close(tree.input_features(), data["feature_ND"])
    assert_close(tree.input_features("ND", nonempty=True), data["feature_ND_nempty"])


@pytest.mark.parametrize(
    ("depth", "full_depth", "batch_size"), [(1, 0, 1), (1, 1, 3), (3, 3, 2), (5, 2, 3), (16, 0, 5)]
)
def test_against_sets_of_cells(depth, full_depth, batch_size, rng):
    points = np.concatenate([POINTS, rng.uniform(-1, 1, (20, 3)).astype(np.float32) ** 5])
    ids = rng.integers(max(batch_size - 1, 1), size=len(points))
    check_against_sets_of_cells(points, ids, depth, full_depth, batch_size)


def test_input_features():
    normals = np.float32([[0, 0, 0], [0, 3, 4], [2, 0, 0], [2, 0, 0], [0, 3, 0]])
    tree = build_octree(POINTS, 2, 1, normals=normals, features=np.arange(5)[:, None])
    mean = POINTS[2:].mean(0)
    offset = (mean + 1) * 2 - [2, 1, 3] - 0.5
    expected = [
        [0, 0, 0, 0, -0.5, -0.5, -0.5, -1, -1, -1, 0],
        [0.8, 0.6, 0, offset @ [0.8, 0.6, 0], *offset, *mean, 3],
        [0, 0.6, 0.8, 0.7, 0.5, 0.5, 0.5, 1, 1, 1, 1],
    ]
    assert_close(tree.input_features("FPLDN", nonempty=True), expected)
    padded = jax.jit(lambda tree: tree.input_features("NDLPF"))(tree)
    assert_close(padded[tree.children(2) >= 0], expected)
    assert not padded[tree.children(2) < 0].any()


def test_a_list_is_the_same_as_ids_in_any_order(rng):
    clouds = [rng.uniform(-1, 1, (count, 3)) for count in (30, 0, 20)]
    order = rng.permutation(50)
    points, ids = np.concatenate(clouds)[order], np.repeat([0, 2], [30, 20])[order]
    listed = build_octree([clouds[0], [], clouds[2]], 4, features=[clouds[0], [], clouds[2]])
    assert_same_tree(listed, build_octree(points, 4, features=points, batch_id=ids))
    assert_same_tree(build_octree(POINTS.tolist(), 3), build_octree([POINTS], 3))


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def as_parameter(array):
    tensor = pytest.importorskip("torch").tensor(array)
    return tensor.requires_grad_(tensor.is_floating_point())


@pytest.mark.parametrize("convert", [big_endian, as_parameter])
def test_host_functions_take_arrays_as_users_have_them(convert, rng):
    clouds = [np.float32(rng.uniform(-1, 1, (count, 3))) for count in (5, 0, 7)]
    ids, centre = np.arange(5) % 2, np.array([0.5, 0, 0])

    def results(convert):
        own = [convert(cloud) for cloud in clouds]
        return (
            build_octree(own, 4, normals=own, features=own),
            build_octree(own[0], 4, batch_id=convert(ids)),
            build_octree(list(own[0]), 4),
            octree.normalize_points(own[0], center=convert(centre), radius=convert(np.array(2.0))),
            octree.bounding_cube(own[2]),
            octree.pad_points(own, 13),
            octree.Capacity(2, 1, 1, convert(np.array([1, 8, 20]))).nonempty,
        )

    jax.tree.map(assert_equal, results(convert), results(np.asarray))


@pytest.mark.parametrize("stacked", [False, True])
def test_a_program_that_takes_an_octree_serialises(stacked, rng):
    cloud = rng.uniform(-1, 1, (9, 3))
    tree, weight = build_octree(cloud, 3, normals=cloud), np.ones((27, 4, 2), np.float32)

    def layer(weight, tree):
        return octree.octree_conv(tree.input_features(), weight, tree, 3), tree

    run = jax.jit(jax.vmap(layer, (None, 0)) if stacked else layer)
    tree = octree.stack([tree, tree]) if stacked else tree
    exported = jax.export.export(run, disabled_checks=export_checks())(weight, tree)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    jax.tree.map(assert_equal, loaded.call(weight, tree), run(weight, tree))
    found, expected = (
        jax.grad(lambda w, f=f: f(w, tree)[0].sum())(weight) for f in (loaded.call, run)
    )
    assert_equal(found, expected)


def test_no_points():
    assert build_octree(np.zeros((0, 3)), 3, batch_id=[], batch_size=0).num_rows(2) == 0
    tree = build_octree(np.zeros((0, 3)), 4, normals=np.zeros((0, 3)))
    assert [tree.num_rows(depth) for depth in range(5)] == [1, 8, 64, 0, 0]
    assert tree.input_features().shape == (0, 4) and tree.neighbors(3, 2, 2, True).shape == (0, 8)


def test_a_computed_table_of_a_tree_without_rows_under_jit():
    table = jax.jit(lambda tree: tree.neighbors(2, 5, nonempty=True))(build_octree([[]], 2, 0))
    assert table.shape == (0, 125)


@pytest.mark.parametrize("nonempty", [False, True])
def test_padding_follows_the_real_rows(nonempty):
    exact = build_octree(POINTS, 4, 1, normals=POINTS)
    tree = build_octree(POINTS, 4, 1, normals=POINTS, capacity=Capacity(4, 1, 1, [1, 5, 6, 7, 9]))
    rows = [1, 5, 6, 7, 9] if nonempty else [1, 8, 40, 48, 56]
    assert [tree.num_rows(depth, nonempty) for depth in range(5)] == rows

    def tables(tree):
        yield from ((tree.coords(4, nonempty), -1), (tree.batch_id(4, nonempty), -1))
        yield from ((tree.children(4), -1), (tree.mask(4, nonempty), False))
        yield from ((tree.neighbors(4, 3, stride, nonempty), -1) for stride in (1, 2))
        yield tree.input_features("NDLP", nonempty), 0

    traced = jax.jit(lambda tree: [table for table, _ in tables(tree)])(tree)
    for (found, fill), (real, _), inside in zip(tables(tree), tables(exact), traced, strict=True):
        assert isinstance(found, np.ndarray) and len(found) > len(real)
        assert_equal(found[: len(real)], real)
        assert (found[len(real) :] == fill).all()
        assert_close(inside.astype(np.float32), found)
    assert tree.num_nodes(4, nonempty) == exact.num_rows(4, nonempty)
    assert_equal(tree.keys(4, nonempty), exact.keys(4, nonempty))


def test_planning_a_capacity(rng):
    small, large = build_octree(POINTS, 3, 1), build_octree([POINTS, POINTS[:2]], 3, 1)
    capacity = plan_capacity(iter([small, large]), headroom=1.5)
    assert capacity == Capacity(3, 1, 2, (2, 8, 8, 8)) == pickle.loads(pickle.dumps(capacity))
    assert plan_capacity([small], headroom=100).nonempty == (1, 8, 64, 300)
    assert capacity.fits(small) and capacity.fits(large)
    assert build_octree(POINTS, 3, 1, capacity=capacity).batch_size == 2
    crowd = rng.uniform(-1, 1, (500, 3))
    assert not capacity.fits(build_octree(crowd, 3, 1)) and not capacity.fits(
        build_octree(POINTS, 3)
    )
    with pytest.raises(
        CapacityError, match="depth 2 needs 64 non-empty rows, but the capacity is 8"
    ):
        build_octree(crowd, 3, 1, capacity=capacity)
    with pytest.raises(CapacityError, match="needs 3 clouds, but the capacity is 2"):
        build_octree([POINTS] * 3, 3, 1, capacity=capacity)


def test_an_octree_is_immutable_and_pickles():
    tree = build_octree([POINTS, POINTS[:2]], 3, 1, normals=[POINTS, POINTS[:2]])
    stored = pickle.loads((DATA / "octree_format_1.pickle").read_bytes())
    for copy in (tree, pickle.loads(pickle.dumps(tree)), stored):
        assert_same_tree(copy, tree)
        with pytest.raises(dataclasses.FrozenInstanceError):
            copy.depth = 2
        with pytest.raises(ValueError, match="read-only"):
            copy.neighbors(3)[0] = 0
    with pytest.raises(ValueError, match="this pickle has format 3"):
        tree.__setstate__({"format": 3})


def changed(state, path, value):
    """A copy with one entry replaced by `value(entry)`, or without it."""
    if not path:
        return value(state)
    copy = state.copy()
    if value is None and len(path) == 1:
        del copy[path[0]]
    else:
        copy[path[0]] = changed(state[path[0]], path[1:], value)
    return copy


def test_every_damage_to_a_pickle_is_named():
    state = build_octree(POINTS, 3, 1, normals=POINTS, features=POINTS).__getstate__()
    arrays = [("counts",), *(("levels", 2, name) for name in state["levels"][2])]
    arrays += [("leaves", name) for name in state["leaves"]]
    others = [(name,) for name in ("format", "depth", "full_depth", "batch_size", "leaves")]
    others += [("levels",), ("levels", 3)]
    damages = [*itertools.product(arrays + others, [None, str, lambda _: 1.5])]
    damages += itertools.product(arrays, [lambda a: a[1:], lambda a: a[None], lambda a: a > 0])
    damages += [((name,), lambda n: n + 1) for name in ("depth", "batch_size", "format", "counts")]
    damages += [((), list), ((), lambda _: None), (("levels", 1, "neighbors"), lambda _: None)]
    for path, value in damages:
        with pytest.raises(ValueError, match=r"^Octree: this pickle is damaged.*: \S.* must "):
            object.__new__(octree.Octree).__setstate__(changed(state, path, value))
    with pytest.raises(ValueError, match=r"^Capacity: this pickle is damaged .*nonempty"):
        object.__new__(Capacity).__setstate__({"depth": 1, "full_depth": 0, "batch_size": 1})


def test_stacks_and_trees_on_a_device_pickle():
    tree = build_octree(POINTS, 3, 1, features=POINTS)
    for own in (stack([tree, tree]), jax.device_put(tree.lighten())):
        assert_same_tree(pickle.loads(pickle.dumps(own)), own)


def test_building_starts_no_jax_backend():
    program = """
import pickle, jax, jax_ops
tree = jax_ops.build_octree([[[0, 0, 0]], []], 4, normals=[[[0, 0, 1]], []])
jax_ops.octree.plan_capacity([pickle.loads(pickle.dumps(tree))]).fits(tree)
tree.input_features("NDLP"), tree.neighbors(4, 2, 2, True), tree.keys(4, True)
try:
    jax.devices()
except RuntimeError:
    print("no backend can start")
"""
    assert "no backend can start" in run_python("-c", program, JAX_PLATFORMS="absent").stdout


@pytest.mark.skipif("JAX_OPS_SANITIZE" in os.environ, reason=skips.UNDER_A_SANITIZER)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("depth=16, full_depth=16", r"depth 11 must have fewer than 2\^31 nodes"),
        ("depth=10, full_depth=10", "fits in the machine's"),
        ("depth=5, full_depth=5, batch_size=32768", "fits in the machine's"),
    ],
)
def test_a_tree_too_large_is_refused_before_it_takes_memory(arguments, message):
    program = f"""
import os, resource, jax_ops
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, [pages * resource.getpagesize() + 50_000_000] * 2)
os.sysconf = dict(SC_PHYS_PAGES=2**24, SC_PAGE_SIZE=4096).get  # The same on a larger machine.
jax_ops.build_octree([[0, 0, 0]], {arguments})
"""
    error = run_python("-c", program, check=False).stderr.splitlines()[-1]
    assert re.match(f"ValueError: build_octree: .*{message}", error)


def test_stacking(rng):
    clouds = [rng.uniform(-1, 1, (count, 3)) for count in (9, 30)]
    exact = [build_octree(cloud, 4) for cloud in clouds]
    trees = [build_octree(cloud, 4, capacity=plan_capacity(exact)) for cloud in clouds]
    stacked = stack(iter(trees))
    assert isinstance(stacked.children(4), np.ndarray)
    assert_equal(stacked.num_nodes(4), [tree.num_nodes(4) for tree in exact])
    assert_equal(jax.vmap(lambda t: t.coords(3, True))(stacked), [t.coords(3, True) for t in trees])
    assert_same_tree(jax.jit(stack)(trees), stacked)
    with pytest.raises(ValueError, match=r"^stack: .*one capacity.*non-empty rows.*octrees\[1\]"):
        stack(exact)
    with pytest.raises(ValueError, match=r"^stack: .*None for the channels of normals, got 3"):
        stack([exact[0], build_octree(clouds[0], 4, normals=clouds[0])])


def test_normalising_keeps_the_detail_of_map_coordinates():
    points = np.array([[5e5, 5.4e6, 100], [5e5 + 4, 5.4e6 + 0.02, 101]])
    center, radius = bounding_cube(points)
    assert_close(center, [5e5 + 2, 5.4e6 + 0.01, 100.5])
    assert radius == 2
    found = normalize_points(points)
    assert found.dtype == np.float32
    assert_close(found, [[-1, -0.005, -0.25], [1, 0.005, 0.25]])
    assert_close(normalize_points(points, center=points[0], radius=8)[1], [0.5, 0.0025, 0.125])
    assert_equal(normalize_points(points[:1]), [[0, 0, 0]])
    assert normalize_points([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"points": POINTS * 1.1}, ValueError, "points must .*normalize_points.*got 2 of 5"),
        ({"points": [[0, np.nan, 0]]}, ValueError, "points must be finite .*got 1 of 1"),
        ({"points": [[0, 1e300, 0]]}, ValueError, "points must be finite .*got 1 of 1"),
        ({"points": POINTS.T}, ValueError, r"points must have shape \(P, 3\), got \(3, 5\)"),
        ({"points": [POINTS, POINTS.T]}, ValueError, r"points\[1\] must have shape \(P, 3\)"),
        ({"depth": 17}, ValueError, "depth must be from 1 to 16, got 17"),
        ({"full_depth": 4}, ValueError, "full_depth must be at most depth = 3, got 4"),
        ({"depth": 16, "full_depth": 16}, ValueError, r"depth 11 must have fewer than 2\^31"),
        ({"capacity": Capacity(16, 0, 1, [2**27] * 17), "depth": 16, "full_depth": 0},
         ValueError, "depth, full_depth and capacity must .*got one of 2455 GB"),
        ({"normals": POINTS[:2]}, ValueError, r"normals must have shape \(5, 3\).*got \(2, 3\)"),
        ({"points": [POINTS], "features": POINTS}, ValueError, "features must be a list of 1"),
        ({"batch_id": [0, 0, 0, 0, -1]}, ValueError, "batch_id must be from 0 to 32767, got -1"),
        ({"batch_id": [0.0] * 5}, TypeError, "batch_id must have an integer dtype, got float64"),
        ({"batch_id": [0] * 5, "points": [POINTS]}, ValueError, "batch_id must be None when"),
        ({"batch_id": [2] * 5, "batch_size": 2}, ValueError, "batch_size must be .* 3.*got 2"),
        ({"batch_size": 32769}, ValueError, "batch_size must be from 0 to 32768, got 32769"),
        ({"capacity": 100}, TypeError, "capacity must be a Capacity, got int"),
        ({"capacity": Capacity(1, 0, 1, [1, 8])}, ValueError, "capacity must have depth 3 .*got 1"),
    ],
)  # fmt: skip
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"^build_octree: {message}"):
        build_octree(**({"points": POINTS, "depth": 3} | changes))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.children(-1), ValueError, "Octree.children: depth must .* 0 to 3, got -1"),
        (lambda t: t.neighbors(0, 2, 2), ValueError, "Octree.neighbors: depth must be at least 1"),
        (lambda t: t.input_features("X"), ValueError, "Octree.input_features: spec must .*got 'X'"),
        (lambda t: t.input_features(), ValueError, ".*built without normals, got 'ND'"),
        (lambda t: jax.jit(lambda t: t.keys(1))(t), TypeError, "Octree.keys: .*must be concrete"),
        (lambda t: jax.jit(lambda p: build_octree(p, 2))(POINTS), TypeError, ".*must be concrete"),
        (lambda t: jax.tree.map(lambda a: a[None], t).coords(3), ValueError, ".*got a stack of"),
        (lambda t: plan_capacity([]), ValueError, "plan_capacity: octrees must hold at least one"),
        (lambda t: plan_capacity([t], 0.5), ValueError, "plan_capacity: headroom must be at least"),
        (lambda t: plan_capacity([t, build_octree(POINTS, 2)]), ValueError, r".*one \(depth, full"),
        (lambda t: Capacity(2, 1, 2, [1, 8, 8]), ValueError, r"Capacity: nonempty\[0\] must be 2"),
        (lambda t: Capacity(2, 1, 1, [1, 8]), ValueError, r"Capacity: nonempty must have depth"),
        (lambda t: normalize_points([[0, np.inf, 0]]), ValueError, "normalize_points: .* 1 of 1"),
    ],
)  # fmt: skip
def test_bad_use(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call(build_octree(POINTS, 3))
