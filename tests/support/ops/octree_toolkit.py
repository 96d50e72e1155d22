"""An octree's padding, pooling, interpolation and other layouts."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import build_octree, octree
from jax_ops.octree._ops.blend import blend
from tests.support import stored_inputs as stored
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.octrees import PADDED, TREE, clouds
from tests.support.sharding import Layout
from tests.support.stored_inputs import four_of
from tests.support.toolkit_references import LINEAR, cells, repadded

BLEND = {
    "kernels": ("blend_forward", "blend_transposed"),
    "free_axes": {"blend_forward": {(0, -2)}, "blend_transposed": {(3, -2)}},  # The rows of x.
}


def linear_case(name, nonempty, depth=2, channels=3):
    function, reference = LINEAR[name]
    blends = name.startswith(("avg_pool", "interpolate", "upsample"))

    def op(x, implementation):
        options = {"implementation": implementation} if blends else {}
        return function(x, TREE, depth, nonempty=nonempty, **options)

    def make(rng, dtype):
        return (normal(rng, (TREE.num_rows(depth, nonempty), channels), dtype),)

    def exact(x):
        weights = reference(TREE, depth, nonempty)
        return weights @ f64(x), lambda dy: [np.tensordot(weights, dy, [range(dy.ndim - 1)] * 2)]

    return Case(op, make, exact, (0,), symbolic=(1,), **(BLEND if blends else {}))


def pad_case():
    def make(rng, dtype):
        return normal(rng, (TREE.num_rows(3, True), 3), dtype), normal(rng, (), dtype)

    def exact(x, value):
        weights = repadded(TREE, 3, True)
        empty = (TREE.mask(3) & ~weights.any(1))[:, None]
        return weights @ f64(x) + empty * f64(value), lambda dy: (
            weights.T @ dy,
            (dy * empty).sum(),
        )

    return Case(
        lambda x, value, implementation: octree.pad(x, TREE, 3, value=value), make, exact, (0, 1)
    )


def moving_points_case():
    """Within a cell's octant the neighbours stay the same, so complex steps give exact slopes."""

    def make(rng, dtype):
        centres = TREE.coords(2, True)[: TREE.num_nodes(2, True)][::3] + 0.5
        offsets = rng.uniform(0.1, 0.4, centres.shape) * rng.choice([-1, 1], centres.shape)
        points = (centres + offsets) / 2 - 1
        return normal(rng, (TREE.num_rows(2, True), 3), dtype), points.astype(wide(dtype))

    cloud = TREE.batch_id(2, True)[: TREE.num_nodes(2, True)][::3]

    def op(x, points, implementation):
        queries = jnp.column_stack([points, cloud.astype(points.dtype)])
        options = {"nonempty": True, "implementation": implementation}
        return octree.interpolate(x, TREE, 2, points=queries, **options)

    def weights_at(points):
        offsets = TREE.coords(2, True) + 0.5 - (points[:, None] + 1) * 2
        tents = 1 - offsets * np.sign(offsets.real)
        near = (tents.real > 0).all(2) & (TREE.batch_id(2, True) == cloud[:, None])
        weights = tents.prod(2) * near
        return weights / (weights.sum(1, keepdims=True) + 1e-12)

    def exact(x, points):
        x, points = f64(x), f64(points)
        slopes = [(weights_at(points + 1e-30j * step) @ x).imag / 1e-30 for step in np.eye(3)]
        weights = weights_at(points)
        return weights @ x, lambda dy: (weights.T @ dy, np.einsum("aqc,qc->qa", slopes, dy))

    return Case(op, make, exact, (0, 1), **BLEND)


def blend_case(x_rows, y_rows, taps, channels):
    def make(rng, dtype):
        table = rng.integers(-1, x_rows, (y_rows, taps), np.int32)
        return normal(rng, (x_rows, channels), dtype), normal(rng, table.shape, wide(dtype)), table

    def exact(x, weights, table):
        rows = np.pad(f64(x), ((0, 1), (0, 0)))  # -1 names the row of zeros.

        def vjp(dy):
            dx = np.zeros_like(rows)
            np.add.at(dx, table, f64(weights)[..., None] * dy[:, None])
            return dx[:-1], np.einsum("ikc,ic->ik", rows[table], dy)

        return np.einsum("ikc,ik->ic", rows[table], f64(weights)), vjp

    return Case(blend, make, exact, (0, 1), **BLEND)


def max_pool_case(nonempty, channels=3, tree=TREE, unpool=False):
    def op(x, implementation):
        options = {"nonempty": nonempty, "implementation": implementation}
        y, indices = octree.max_pool(x, tree, 3, return_indices=True, **options)
        return octree.max_unpool(y, tree, 2, indices=indices, nonempty=nonempty) if unpool else y

    def make(rng, dtype):
        return (normal(rng, (tree.num_rows(3, nonempty), channels), dtype),)

    def exact(x):
        parents = {cell: row for row, cell in enumerate(cells(tree, 2, nonempty))}
        families = collections.defaultdict(list)
        for row, cell in enumerate(cells(tree, 3, nonempty)):
            if cell:
                families[parents[*(n // 2 for n in cell[:3]), cell[3]]].append(row)
        # For each element of the result, the row of x that it copies, or a last row of zeros.
        sources = np.full((len(x) if unpool else tree.num_rows(2, nonempty), channels), len(x))
        for parent, rows in families.items():
            best = np.array(rows)[f64(x[rows]).argmax(0)]
            sources[best if unpool else parent, range(channels)] = best

        def vjp(dy):
            dx = np.zeros((len(x) + 1, channels))
            np.put_along_axis(dx, sources, dy, 0)
            return [dx[:-1]]

        return np.take_along_axis(np.pad(f64(x), ((0, 1), (0, 0))), sources, 0), vjp

    return Case(
        op, make, exact, (0,), ("max_pool",), free_axes={"max_pool": {(0, -2)}}, symbolic=(1,)
    )


def stack_of_features(rng, members, _):
    trees = [build_octree(clouds(n % 4), 3, 1, capacity=PADDED) for n in range(members)]
    return normal(rng, (members, TREE.num_rows(3, True), 4)), octree.stack(trees)


def down_and_up(xs, trees, implementation):
    def member(x, tree):
        y = octree.max_pool(x, tree, 3, nonempty=True, implementation=implementation)
        return octree.upsample(y, tree, 2, nonempty=True, implementation=implementation)

    return jax.vmap(member)(xs, trees)


PTX = [("PickLargest|Blend", 12, [WIDE_LOAD, WIDE_STORE])]


CASES = {
    "max_pool": max_pool_case(True),
    "max_unpool": max_pool_case(False, unpool=True),
    "interpolate": moving_points_case(),
    "pad": pad_case(),
    "depad": linear_case("pad", False),
    "avg_pool": linear_case("avg_pool", True),
    "upsample": linear_case("upsample-linear", False, depth=1),
    "global_pool": linear_case("global_pool", True),
    "to_columns": linear_case("to_columns", True),
    "to_voxels": linear_case("to_voxels", True),
}
EDGES = {
    "max_pool-wide": max_pool_case(True, 67),
    "max_pool-all-nodes": max_pool_case(False, 16),
    "max_pool-no-points": max_pool_case(True, tree=build_octree([[]], 3, 0)),
    "avg_pool-wide": linear_case("avg_pool", False, 3, 67),
    # Rows beyond one digit of CUDA's sort, and then rows that many threads share.
    "blend-many-rows": blend_case(700, 1500, 8, 16),
    "blend-many-repeats": blend_case(3, 2500, 4, 9),
    "blend-no-x-rows": blend_case(0, 5, 2, 3),
    "blend-no-y-rows": blend_case(5, 0, 2, 3),
}
LAYOUTS = {"stack": Layout(down_and_up, stack_of_features, "i,i->i", shared_gradients=0)}
LARGES = {
    "max_pool": max_pool_case(False, 256, build_octree([[]] * 512, 3, 3)),
    "blend": blend_case(200_000, 1_000_003, 8, 32),
    "blend-coarse": blend_case(60, 20_003, 8, 32),
}

PLANS = {
    "max_pool": max_pool_case(False, 168, build_octree([[]] * 16, 3, 3)),
    "blend": blend_case(700, 5001, 8, 16),
}


def random_blend(draw):
    return blend_case(*(draw.size(most) for most in (400, 400, 9, 70)))


def programs():
    def interpolate(x, points, implementation="auto"):
        return octree.interpolate(x, stored.TREE, 2, points=points, implementation=implementation)

    def max_pool(x):
        return octree.max_pool(x, stored.TREE, 3, nonempty=True)

    on_the_kernel = functools.partial(interpolate, implementation="ffi")
    return {
        "interpolate": four_of(interpolate, stored.rows(2, 2), stored.QUERIES),
        "interpolate_on_the_kernel": four_of(on_the_kernel, stored.rows(2, 2), stored.QUERIES),
        "max_pool": four_of(max_pool, stored.rows(3, 2, True)),
    }


def long_sums(rng):
    tree = build_octree(rng.uniform(-1, 1, (5000, 3)), 4)
    queries = np.pad(np.float32(rng.uniform(-1, 1, (200, 3))), ((0, 0), (0, 1)))

    def interpolate(x, points):
        return octree.interpolate(x, tree, 2, points=points)

    def pad(depth):
        return lambda x, value: octree.pad(x, tree, depth, value=value)

    return {
        "interpolate": (jax.vmap(interpolate, (0, None)), normal(rng, (256, 64, 8)), queries),
        "pad-value": (pad(4), normal(rng, (tree.num_rows(4, True), 64)), normal(rng, ())),
        "pad-vmap": (jax.vmap(pad(2), (None, 0)), normal(rng, (64, 16)), normal(rng, 256)),
    }


ENTRY = Entry(
    sources=[
        "jax_ops/octree/_ops",
        "jax_ops/octree/_tree/tables.py",
        "jax_ops/_core/row_moves.py",
        "csrc/max_pool",
        "csrc/sparse_conv",
        "tests/support/toolkit_references.py",
        "tests/support/octrees.py",
    ],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans=PLANS,
    random={"blend": random_blend, "any-case": lambda draw: draw.one_of(*CASES.values())},
    ptx=PTX,
    programs=programs,
    long_sums=long_sums,
)
