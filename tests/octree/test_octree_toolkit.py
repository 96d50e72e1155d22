"""Padding, pooling, interpolation and the other layouts, against lookups by coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import build_octree, export_checks, octree
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.data import load, recorded
from tests.support.kernels import kernel_calls
from tests.support.octrees import PADDED, TREE, assert_same_tree, clouds
from tests.support.sharding import collectives, mesh_of
from tests.support.toolkit_references import (
    ALL,
    LINEAR,
    QUERIES,
    cells,
    partial,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def features(rng, tree, depth, nonempty, dtype=np.float32):
    x = normal(rng, (tree.num_rows(depth, nonempty), 3), dtype)
    x[~tree.mask(depth, nonempty)] = np.nan
    return x


@pytest.mark.numerics
@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize(
    ("nonempty", "dtype"),
    [(False, "float32"), (True, "float32"), (True, "bfloat16"), (False, "float64")],
)
def test_linear_maps_ignore_nan_on_padding_both_ways(name, nonempty, dtype, rng):
    (op, reference), dtype, depth = LINEAR[name], jnp.dtype(dtype), 2 if "upsample" in name else 3
    x, weights = features(rng, TREE, depth, nonempty, dtype), reference(TREE, depth, nonempty)
    expected = weights @ np.nan_to_num(f64(x))
    dy = normal(rng, expected.shape, dtype)
    dx = np.tensordot(weights, f64(dy), [range(dy.ndim - 1)] * 2)
    dy[~weights.any(-1)] = np.nan
    with jax.enable_x64(dtype == np.float64):
        run = jax.jit(
            lambda tree: value_and_vjp(lambda x: op(x, tree, depth, nonempty=nonempty), dy, x)
        )
        for found, wanted in zip(run(TREE), (expected, dx), strict=True):
            assert found.dtype == dtype
            assert_close(found, wanted)


@pytest.mark.parametrize("nonempty", [False, True])
def test_max_pool_takes_the_first_of_equals(nonempty, rng):
    x = np.rint(features(rng, TREE, 3, nonempty)) - 3
    x[0, 0] = np.nan
    fine = {cell: row for row, cell in enumerate(cells(TREE, 3, nonempty))}
    y, octants = np.zeros((TREE.num_rows(2, nonempty), 3)), np.zeros((TREE.num_rows(2, True), 3))
    dy, dx, unpooled = features(rng, TREE, 2, nonempty), np.zeros_like(x), np.zeros_like(x)
    for rank, cell in enumerate(filter(None, cells(TREE, 2, True))):
        rows = [fine.get((*(2 * np.array(cell[:3]) + o), cell[3])) for o in np.ndindex(2, 2, 2)]
        octants[rank] = np.argmax([[-np.inf] * 3 if r is None else x[r] for r in rows], 0)
        parent, best = (
            cells(TREE, 2, nonempty).index(cell),
            ([rows[int(o)] for o in octants[rank]], range(3)),
        )
        y[parent], dx[best], unpooled[best] = x[best], dy[parent], x[best]
    op = partial(octree.max_pool, octree=TREE, depth=3, nonempty=nonempty)
    jax.tree.map(assert_equal, value_and_vjp(op, dy, x), (y, dx))
    assert_equal(op(x, return_indices=True)[1], octants)
    y[~TREE.mask(2, nonempty)] = np.nan
    unpool = partial(
        octree.max_unpool, octree=TREE, depth=2, indices=np.int64(octants), nonempty=nonempty
    )
    found, back = value_and_vjp(unpool, x, np.float32(y))
    assert_equal(found, unpooled)
    assert_equal(back, op(x))


@pytest.mark.numerics
def test_a_child_of_minus_infinity_beats_one_that_is_absent(implementation):
    tree = build_octree([[0.9, 0.9, 0.9], [0.9, 0.9, 0.6]], 3)
    x = np.full((2, 1), -np.inf, np.float32)
    op = partial(
        octree.max_pool, octree=tree, depth=3, nonempty=True, implementation=implementation
    )
    y, dx = value_and_vjp(op, np.ones((1, 1), np.float32), x)
    assert_equal(y, [[-np.inf]])
    assert_equal(dx, [[1], [0]])
    assert_equal(op(x, return_indices=True)[1], [[6]])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.one_in(2)
@pytest.mark.transformation
def test_vmap_over_a_sharded_stack(name, kind, rng):
    nonempty, trees = (
        kind == "Auto",
        [build_octree(clouds(n), 3, 1, capacity=PADDED) for n in range(4)],
    )
    xs = [features(rng, tree, 2, nonempty) for tree in trees]

    def run(x, tree):
        y, vjp = jax.vjp(lambda x: ALL[name](x, tree, 2, nonempty=nonempty), x)
        return y, vjp(y)[0]

    expected = [np.stack(parts) for parts in zip(*map(jax.jit(run), xs, trees), strict=True)]
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put((np.stack(xs), octree.stack(trees)), jax.P("a"))
        compiled = jax.jit(jax.vmap(run)).lower(*placed).compile()
    jax.tree.map(assert_close, list(compiled(*placed)), expected)
    assert not collectives(compiled)


@pytest.mark.transformation
def test_a_computed_table_of_a_stack_on_an_explicit_mesh():
    trees = [build_octree(clouds(n), 3, 1, capacity=PADDED) for n in range(4)]
    with jax.set_mesh(mesh_of("Explicit")):
        placed = jax.device_put(octree.stack(trees), jax.P("a"))
        found = jax.jit(jax.vmap(lambda tree: tree.neighbors(3, 5, nonempty=True)))(placed)
    np.testing.assert_array_equal(found, [tree.neighbors(3, 5, nonempty=True) for tree in trees])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("tree", "channels"), [(build_octree([[]], 3, 0), 2), (TREE, 0)], ids=["no-rows", "no-channels"]
)
@pytest.mark.transformation
def test_empty_inputs(name, tree, channels):
    x = np.ones((tree.num_rows(2, True), channels), np.float32)
    y, vjp = jax.vjp(lambda x: ALL[name](x, tree, 2, nonempty=True), x)
    assert y.shape[-1] == channels and not y.any() and vjp(y)[0].shape == x.shape


@pytest.mark.transformation
@pytest.mark.parametrize("name", ["pad", "global_pool", "to_columns", "to_voxels"])
def test_a_plain_linear_map_transposes(name, rng):
    op, reference = LINEAR[name]
    x, weights = np.nan_to_num(features(rng, TREE, 3, True)), reference(TREE, 3, True)
    dy = normal(rng, (*weights.shape[:-1], 3))
    (dx,) = jax.linear_transpose(lambda x: op(x, TREE, 3, nonempty=True), x)(dy)
    assert_close(dx, np.tensordot(weights, f64(dy), [range(dy.ndim - 1)] * 2))


@pytest.mark.transformation
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda_module)])
@pytest.mark.parametrize(
    ("pool", "kernel"), [(octree.max_pool, "max_pool"), (octree.avg_pool, "blend_forward")]
)
def test_pooling_exports_as_what_it_runs(pool, kernel, platform, rng):
    def calls(implementation, checks):
        run = jax.jit(lambda x: pool(x, TREE, 3, implementation=implementation))
        export = jax.export.export(run, platforms=[platform], disabled_checks=checks)
        return kernel_calls(export(features(rng, TREE, 3, False)).mlir_module())

    assert calls("auto", export_checks()) == [kernel]
    assert calls("xla", []) == []


def test_the_points_gradient_against_finite_differences(x64, rng):
    x, points = f64(features(rng, TREE, 3, False)), f64(QUERIES)
    op = jax.jit(lambda points: octree.interpolate(x, TREE, 3, points=points).sum(1))
    steps = np.eye(4)[:3] * 1e-7
    slopes = np.stack([(op(points + h) - op(points - h)) / 2e-7 for h in steps], 1)
    (found,) = jax.vjp(op, points)[1](np.where(points[:, 3] < 0, np.nan, 1))
    assert np.abs(slopes[:37]).max() > 1
    assert_close(found[:75, :3], slopes[:75], 1e-6)
    assert not found[:, 3].any() and not found[-5:].any()


def test_queries_on_borders(x64):
    tree, x = build_octree([[0.25 - 1e-9, 0.1, 0.1]], 3), np.ones((1, 1))
    op = partial(octree.interpolate, x, tree, 3, nonempty=True)
    assert op(points=[[0.25 - 1e-9, 0.1, 0.1, 0]], method="nearest") == 1
    # At the centre of the absent cell beside it.
    assert not jax.grad(lambda q: op(points=q).sum())(np.array([[0.125, 0.125, 0.125, 0]])).any()


def test_a_clouds_mean_over_many_rows():
    tree = build_octree([[], []], 6, 6)
    assert_close(octree.global_pool(np.full((2 * 8**6, 1), 0.7, np.float32), tree, 6), [[0.7]] * 2)


@pytest.mark.parametrize(("dtype", "value"), [(np.int32, -1), (bool, True), (np.uint8, 255)])
def test_labels_pad_too(dtype, value):
    labels = (np.arange(TREE.num_rows(3, True)) % 2).astype(dtype)
    padded = octree.pad(labels, TREE, 3, value=value)
    assert padded.dtype == dtype
    assert_equal(
        padded, np.where(TREE.children(3) < 0, value * TREE.mask(3), labels[TREE.children(3)])
    )
    assert_equal(octree.depad(padded, TREE, 3), labels * TREE.mask(3, True))


@pytest.mark.parametrize(**recorded("octree"))
@pytest.mark.parametrize("nonempty", [False, True])
def test_recorded_vectors(path, nonempty):
    data, n = load(path), int(nonempty)
    tree = build_octree(
        data["points"], data["depth"], data["full_depth"], batch_id=data["batch_id"]
    )
    depth = data[f"maxpool{n}_depth"]
    place = {"octree": tree, "depth": depth, "nonempty": nonempty}

    def check(prefix, op, compare, *inputs):
        found = value_and_vjp(op, *(data[prefix + name] for name in ("grad_out", *inputs)))
        for array, name in zip(found, ["out", *(f"grad_{name}" for name in inputs)], strict=True):
            compare(array, data[prefix + name])

    check(f"maxpool{n}_", partial(octree.max_pool, **place), assert_equal, "x")
    y, indices = octree.max_pool(data[f"maxpool{n}_x"], **place, return_indices=True)
    assert_equal(indices, data[f"maxpool{n}_indices"])
    unpooled = octree.max_unpool(y, tree, depth - 1, indices=indices, nonempty=nonempty)
    assert_equal(unpooled, data[f"maxpool{n}_unpool"])
    place["depth"] = data[f"interp{n}_depth"]
    interpolate = partial(octree.interpolate, points=data["interp_pts"], **place)
    check(f"interp{n}_", interpolate, assert_close, "x")
    assert_close(
        interpolate(data[f"interp{n}_x"], method="nearest"), data[f"interp{n}_out_nearest"]
    )


@pytest.mark.parametrize("depth", [3, 16])
def test_changing_the_capacity_is_building_again(depth):
    def build(count, capacity=None):
        own = clouds(0)[:count]
        return build_octree(own, depth, 1, normals=own, features=own, capacity=capacity)

    capacity = octree.plan_capacity([build(3)], 2)
    assert_same_tree(build(2).with_capacity(capacity), build(2, capacity))
    assert_same_tree(jax.device_put(build(3, capacity)).with_capacity(None), build(3))
    with pytest.raises(octree.CapacityError, match=r"^Octree.with_capacity: depth 0 needs 3"):
        build(3).with_capacity(octree.plan_capacity([build(1)]))


def test_padding_points():
    queries = octree.pad_points([[[0.5, 0, 0]], [], np.ones((1, 3))], 3)
    assert queries.dtype == np.float32
    assert queries.tolist() == [[0.5, 0, 0, 0], [1, 1, 1, 2], [0, 0, 0, -1]]


X = np.ones((TREE.num_rows(3), 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: octree.pad(X, TREE, 3), r"pad: x must have shape \(\d+, 2\) at depth 3 with non"),
        (lambda: octree.pad(np.uint8(range(3)), TREE, 0, value=-1), "pad: value must fit .*uint8"),
        (lambda: octree.depad(X, None, 3), "depad: octree must be an Octree"),
        (lambda: octree.max_pool(X, TREE, 0), "max_pool: depth must be from 1 to 3, got 0"),
        (lambda: octree.max_pool(np.int32(X), TREE, 3), "max_pool: x must have dtype float32"),
        (lambda: octree.max_unpool(X[:3], TREE, 0, indices=X), "max_unpool: indices must have an"),
        (lambda: octree.max_unpool(X[:3], TREE, 0, indices=[1]), "max_unpool: indices must have s"),
        (lambda: octree.upsample(X, TREE, 3), "upsample: depth must be from 0 to 2, got 3"),
        (lambda: octree.avg_pool(X, TREE, 3, kernel_size=4), "avg_pool: kernel_size must have"),
        (lambda: octree.interpolate(X, TREE, 3, points=X), r"interpolate: points .*\(Q, 4\)"),
        (lambda: octree.interpolate(X, TREE, 3, points=np.float16(QUERIES[:1])), ".*or wider"),
        (lambda: octree.interpolate(X, TREE, 3, points=QUERIES, method="cubic"), ".*got 'cubic'"),
        (lambda: octree.global_pool(X, octree.stack([TREE]), 3), "global_pool: .*use vmap"),
        (lambda: octree.to_voxels(X[:0], build_octree([[]], 11), 11), r"to_voxels: .*2\^31"),
        (lambda: octree.pad_points(clouds(0), 36), "pad_points: the clouds have 37 points"),
        (lambda: octree.pad_points(clouds(0)[0], 99), r"pad_points: clouds\[0\] must have shape"),
    ],
)  # fmt: skip
@pytest.mark.transformation
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
