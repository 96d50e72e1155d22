"""Grids and their tables, against brute force."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import sparse_conv, voxels
from jax_ops.voxels import Grid, downsample, neighbors, plan_capacity, to_dense, voxelize
from tests.support import voxels as brute_force
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.processes import run_python

SHAPE = 9, 8, 11
ROWS = [[0, 1, 2, 3], [1, 1, 2, 3], [-1, -1, -1, -1]]
GRID = Grid(ROWS, 8, 2)
REFUSED = ValueError, jax.errors.JaxRuntimeError


@pytest.mark.numerics
@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("seed", range(6))
def test_all_three_tables(seed, implementation):
    rng = np.random.default_rng(seed)
    sizes = brute_force.random_sizes(rng)
    sizes[0] = (3, 3, 3) if seed % 2 else sizes[0]  # That size has a kernel of its own.
    fine = brute_force.random_indices(rng, SHAPE, 2, 90, 9)
    coarse, choice = (
        brute_force.coarse_indices(fine, SHAPE, sizes),
        {"implementation": implementation},
    )
    odd, dilation = np.array(sizes[0]) | 1, sizes[3]

    @jax.jit
    def tables(grid):
        onto, dropped = downsample(grid, *sizes, capacity=len(coarse), **choice)
        assert onto.shape == brute_force.coarse_shape(SHAPE, sizes)
        there = neighbors(grid, *sizes, onto=onto, **choice)
        back = neighbors(onto, *sizes, onto=grid, inverse=True, **choice)
        return onto.indices, dropped, there, back, neighbors(grid, odd, dilation=dilation, **choice)

    expected = [coarse, 0, brute_force.table(fine, coarse, sizes)]
    expected.append(brute_force.table(coarse, fine, sizes, inverse=True))
    expected.append(brute_force.table(fine, fine, (odd, 1, odd // 2 * dilation, dilation)))
    jax.tree.map(assert_equal, list(tables(Grid(fine, SHAPE, 2))), expected)


@pytest.mark.numerics
@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_the_far_corner_of_a_vast_grid(implementation, rng):
    shape, sizes = (2**18, 2**12, 2**30), (3, 2, 1, 1)
    fine = brute_force.random_indices(rng, (4, 4, 4), 3, 50)
    fine[:, 1:] += np.array(shape, np.int32) - 4
    grid, choice = Grid(fine, shape, 3), {"implementation": implementation}
    coarse, _ = downsample(grid, *sizes, **choice)
    assert_equal(coarse.indices, brute_force.coarse_indices(fine, shape, sizes))
    assert_equal(neighbors(grid, 3, **choice), brute_force.table(fine, fine, (3, 1, 1, 1)))


def test_memory_follows_the_voxels_and_not_the_volume():
    def temporaries(rows, side):
        def tables(indices):
            grid = Grid(indices, side, 1)
            coarse, _ = downsample(grid, 3, 2, 1, capacity=2 * rows, implementation="xla")
            return neighbors(grid, 3, 2, 1, onto=coarse, implementation="xla")

        compiled = jax.jit(tables).lower(jax.ShapeDtypeStruct((rows, 4), np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    usual = temporaries(1000, 100)
    assert temporaries(1000, 1000) < 1.1 * usual and temporaries(10_000, 100) < 11 * usual


def test_the_padding_is_found_from_the_shapes_or_asked_for():
    for padding in 0, 1:
        coarse, _ = downsample(GRID, 3, 2, padding)
        assert_equal(
            neighbors(GRID, 3, 2, onto=coarse), neighbors(GRID, 3, 2, padding, onto=coarse)
        )
    grid = Grid(ROWS, 9, 2)  # Here both paddings give three cells.
    with pytest.raises(ValueError, match=r"^neighbors: padding must be given"):
        neighbors(grid, 3, 3, onto=downsample(grid, 3, 3)[0])


def test_too_small_a_capacity_is_an_error_unless_dropping_is_asked_for():
    def halve(grid, **options):
        return downsample(grid, 3, 2, 1, capacity=3, **options)

    with pytest.raises(ValueError, match=r"more than capacity=3 rows.*its 8 voxels"):
        halve(GRID)
    with pytest.raises(REFUSED, match="more than capacity=3 rows"):
        jax.block_until_ready(jax.jit(halve)(GRID))
    with pytest.raises(ValueError, match="capacity must be given under jit"):
        jax.jit(lambda grid: downsample(grid, 3, 2))(GRID)
    coarse, dropped = halve(GRID, overflow="drop")
    assert dropped == 5 and coarse.mask.all()
    assert neighbors(coarse, 3, 2, 1, onto=GRID, inverse=True).max(1).tolist() == [2, -1, -1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 1, 2, 3], "name each voxel once"),
        ([0, 8, 0, 0], "lie within 2 clouds"),
        ([0, 0, 0, -1], "lie within 2 clouds"),
        ([2, 0, 0, 0], "lie within 2 clouds"),
        ([-2, 0, 0, 0], "lie within 2 clouds"),
    ],
)
def test_a_repeated_or_outside_index_is_an_error(row, message, wrap):
    with pytest.raises(REFUSED, match=f"Grid: indices must {message}"):
        jax.block_until_ready(wrap(lambda rows: Grid(rows, 8, 2))(np.int32([*ROWS, row])))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "onto",
    [Grid(ROWS, 16, 2), Grid(ROWS, 8, 3), Grid(ROWS[:1], 8, 2), Grid([*ROWS, [0, 7, 7, 7]], 8, 2)],
    ids=["shape", "clouds", "fewer-voxels", "more-voxels"],
)
def test_an_inverse_onto_another_grid_is_an_error(onto, wrap):
    back = wrap(lambda coarse, onto: neighbors(coarse, 3, 2, 1, onto=onto, inverse=True))
    with pytest.raises(REFUSED, match="grid must be what `downsample` gives for onto"):
        jax.block_until_ready(back(downsample(GRID, 3, 2, 1)[0], onto))


def test_an_inverse_takes_the_coarse_rows_in_any_order():
    coarse, _ = downsample(GRID, 3, 2, 1, capacity=10)
    turned = Grid(coarse.indices[::-1], coarse.shape, 2)
    found, expected = (neighbors(own, 3, 2, 1, onto=GRID, inverse=True) for own in (turned, coarse))
    assert_equal(found, np.where(expected < 0, -1, 9 - expected))


def test_dense_features_and_their_gradient_ignore_padding():
    dense, vjp = jax.vjp(lambda x: to_dense(x, GRID), jnp.array([[1.0], [2.0], [np.nan]]))
    assert dense.shape == (2, 8, 8, 8, 1) and dense.sum() == 3 and dense[1, 1, 2, 3, 0] == 2
    assert vjp(dense)[0].tolist() == [[1], [2], [0]]


def test_sparse_conv_adds_its_bias_to_every_row(rng):
    x, weight, bias = normal(rng, (3, 2)), normal(rng, (27, 2, 5)), normal(rng, 5)
    table = neighbors(GRID, 3)
    y, vjp = jax.vjp(lambda bias: sparse_conv(x, weight, table, bias=bias), bias)
    assert_close(y, np.asarray(sparse_conv(x, weight, table)) + bias)
    assert_close(vjp(y)[0], y.sum(0))


def test_a_grid_is_pickled_and_is_an_exported_programs_argument():
    grid = pickle.loads(pickle.dumps(GRID))
    program = jax.export.export(jax.jit(lambda grid: grid.mask))(grid).serialize()
    assert jax.export.deserialize(program).call(GRID).tolist() == [True, True, False]


def test_capacities_are_the_most_of_any_sample():
    def twice(grid):
        return downsample(downsample(grid, 3, 2, 1, capacity=1)[0], 2, 2)

    samples = [(GRID,), (Grid([[0, 3, 3, 3], [0, 0, 0, 0]], 8, 2),)]
    assert plan_capacity(twice, iter(samples), headroom=2) == [18, 16]


def test_planning_sees_through_transformations_and_leaves_no_trace():
    @jax.jit
    def halve(stack):
        return jax.vmap(lambda rows: downsample(Grid(rows + 0, 8, 2), 3, 2, 1, capacity=30)[0])(
            stack
        )

    stack = np.int32([ROWS, [[0, 3, 3, 3], [0, 0, 0, 0], [1, 0, 0, 0]]])
    for _ in range(2):
        assert plan_capacity(halve, [(stack,)], headroom=1) == [10]
        assert halve(stack).indices.shape == (2, 30, 4)


def test_a_remembered_table_is_neither_stale_nor_donated():
    grid = Grid(jnp.int32([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 5]]), 8, 1)
    neighbors(grid, (1, 1, 3)).delete()
    assert neighbors(grid, (1, 1, 3))[0].tolist() == [-1, 0, 1]
    grid.indices = grid.indices[::-1]
    assert neighbors(grid, (1, 1, 3))[0].tolist() == [-1, 0, -1]


def test_an_unsigned_index_does_not_wrap_round_to_padding():
    with pytest.raises(REFUSED, match="Grid: indices must lie within"):
        jax.block_until_ready(jax.jit(lambda rows: Grid(rows, 8, 2))(np.int32(ROWS).astype("u4")))


@pytest.mark.parametrize("most", [None, 2])
def test_voxels_have_the_means_of_their_first_points(most, rng):
    clouds = [rng.uniform(-1.2, 1.2, (count, 4)).astype(np.float32) for count in (300, 0, 50)]
    clouds[0][:3, :3] = [[np.nan, 0, 0], [0, np.inf, 0], [1, 0, 0]]
    size, found = np.float32([0.5, 0.25, 1]), collections.defaultdict(list)
    for number, cloud in enumerate(clouds):
        for point in cloud[((cloud[:, :3] >= -1) & (cloud[:, :3] < 1)).all(1)]:
            found[number, *np.int32((point[:3] + 1) // size)[::-1]].append(point)
    x, grid = voxelize(clouds, size, (-1, -1, -1, 1, 1, 1), max_points=most, capacity=200)
    assert (grid.shape, grid.batch_size) == ((2, 8, 4), 3)
    assert_equal(grid.indices, brute_force.with_capacity(np.int32(list(found)), 200))
    assert_close(x[grid.mask], np.array([np.mean(own[:most], 0) for own in found.values()]))
    assert not x[~grid.mask].any()


def test_a_loaders_worker_starts_no_backend():
    code = "from jax_ops.voxels import *; g = voxelize([[[0, 0, 0]]], 1, [0, 0, 0, 1, 1, 1])[1]; "
    run_python("-c", code + "assert Grid(g.indices, 4, 1).mask.all()", JAX_PLATFORMS="absent")


POINTS, BOUNDS = np.eye(3), (0, 0, 0, 2, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grid([[0.0, 1, 2, 3]], 8, 1), "Grid: indices must have an integer dtype"),
        (lambda: Grid([[1, 2, 3]], 8, 1), "Grid: indices must .*cloud, z, y and x"),
        (lambda: Grid(np.int64([[0, 0, 0, 2**32]]), 8, 1), "Grid: indices must lie within"),
        (lambda: Grid(ROWS, 2**21, 2), "Grid: the grid must have at most"),
        (lambda: neighbors(np.int32(ROWS), 3), "neighbors: grid must be a voxels.Grid"),
        (lambda: neighbors(GRID, 2), "neighbors: kernel_size must be odd"),
        (lambda: neighbors(GRID, 3, 2), "neighbors: onto must be given"),
        (lambda: neighbors(GRID, 3, 2, 1, onto=GRID), "neighbors: onto must be what"),
        (lambda: downsample(GRID, 9, 1), "downsample: kernel_size must fit"),
        (lambda: downsample(GRID, 3, 0), "downsample: stride must"),
        (lambda: to_dense(np.ones((2, 1)), GRID), "to_dense: x must"),
        (lambda: to_dense(np.ones((3, 1)), Grid(ROWS, 2048, 2)), "to_dense: grid must have fewer"),
        (lambda: voxelize(POINTS, 1, BOUNDS, capacity=2), "voxelize: capacity must hold the 3"),
        (lambda: voxelize(POINTS, 0, BOUNDS), "voxelize: voxel_size must"),
        (lambda: voxelize(POINTS, 1, (0, 2, 0, 2, 0, 2)), "voxelize: bounds must span"),
        (lambda: voxelize(POINTS[:, :2], 1, BOUNDS), r"voxelize: points\[0\] must have x, y and z"),
        (lambda: voxelize([POINTS, np.eye(4)], 1, BOUNDS), r"voxelize: points\[1\] must"),
        (lambda: voxels.plan_capacity(len, []), "plan_capacity: samples must have at least one"),
        (
            lambda: sparse_conv(POINTS, np.ones((1, 3, 2)), [[0]], bias=[1]),
            "sparse_conv: bias must",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message}"):
        call()
