import functools
import itertools
import math

import jax
import numpy as np
import pytest

from jax_ops import build_octree, octree_conv, octree_deconv
from jax_ops.octree import plan_capacity, stack
from tests.ops.test_sparse_conv import FREE_AXES, KERNELS
from tests.ops.test_sparse_conv import reference as sparse_reference
from tests.support.contract import Case, Contract
from tests.support.helpers import (
    WIDE_LOAD,
    assert_close,
    assert_equal,
    f64,
    load,
    normal,
    recorded,
    value_and_vjp,
    wide,
)
from tests.support.sharding import Layout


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


def make_case(transposed, extents, stride, nonempty, groups=1, tree=TREE, fine=3, widths=(3, 2)):
    """`widths` are a group's channels at the fine depth, and at the coarse one."""
    channels = [width * groups for width in widths]
    depth = fine - (stride - 1) * transposed

    def make(rng, dtype):
        x = normal(rng, (tree.num_rows(depth, nonempty), channels[transposed]), dtype)
        x[~tree.mask(depth, nonempty)] = np.nan
        weight = normal(rng, (math.prod(extents), channels[0] // groups, channels[1]), wide(dtype))
        return x, weight, normal(rng, channels[not transposed], wide(dtype))

    def reference(x, weight, bias):
        table, live = table_from_cells(tree, fine, extents, stride, nonempty)
        biased = tree.mask(fine, nonempty) if transposed else live
        blocks = np.kron(np.eye(groups), np.ones(widths))
        dense = np.tile(weight, (1, groups, 1)) * blocks
        if transposed:
            y, _ = sparse_reference(np.zeros((len(biased), channels[0])), dense, table)[1](f64(x))
        else:
            y, _ = sparse_reference(x, dense, table)

        def vjp(dy):
            if transposed:
                dx, back = sparse_reference(dy, dense, table)
                _, ddense = back(f64(x))
            else:
                dx, ddense = sparse_reference(x, dense, table)[1](dy)
            dweight = (ddense * blocks).reshape(len(weight), groups, widths[0], -1).sum(1)
            return dx, dweight, dy[biased].sum(0)

        return y + biased[:, None] * f64(bias), vjp

    def op(x, weight, bias, implementation):
        options = {"kernel_size": extents, "stride": stride, "nonempty": nonempty, "groups": groups}
        options |= {"bias": bias, "precision": "highest", "implementation": implementation}
        return (octree_deconv if transposed else octree_conv)(x, weight, tree, depth, **options)

    prefix = "narrow" if groups >= 8 else "sparse"
    kernels = *(name.replace("sparse", prefix) for name in KERNELS), KERNELS[2]  # For the bias.
    free = FREE_AXES | {
        name.replace("sparse", "narrow"): {(buffer, -3) for buffer, _ in axes}
        for name, axes in FREE_AXES.items()
    }
    return Case(op, make, reference, (0, 1, 2), kernels, free_axes=free)


def make_layout(function, depth, taps, nonempty, **options):
    def make(rng, members, _):
        trees = stack(build_octree(clouds(n % 4), 3, 1, capacity=PADDED) for n in range(members))
        x = normal(rng, (members, trees.num_rows(depth, nonempty), 4))
        return x, normal(rng, (taps, 4, 4)), normal(rng, 4), trees

    def op(*arrays, implementation):
        def member(x, weight, bias, tree):
            chosen = {"nonempty": nonempty, "implementation": implementation, **options}
            return function(x, weight, tree, depth, bias=bias, precision="highest", **chosen)

        return jax.vmap(member, (0, None, None, 0))(*arrays)

    return Layout(op, make, "i,,,i->i", shared_gradients=2)


PTX = [("GatherNarrow", 4, [WIDE_LOAD]), ("SumNarrow", 4, [WIDE_LOAD])]


class TestContract(Contract):
    cases = {
        "conv": make_case(False, (3, 3, 3), 1, True),
        "deconv": make_case(True, (2, 2, 2), 2, False),
        "narrow-groups": make_case(False, (3, 1, 2), 2, True, groups=9, widths=(2, 3)),
    }
    edges = {
        "depthwise": make_case(False, (3, 3, 3), 1, False, 168, widths=(1, 1)),
        "depthwise-deconv": make_case(True, (3, 3, 3), 2, False, 5, widths=(1, 1)),
        "narrow-many-rows": make_case(False, (3, 2, 1), 1, False, 24, FULL, widths=(4, 2)),
        "narrow-no-points": make_case(True, (2, 2, 2), 2, True, 8, build_octree([[]], 3, 2)),
        "wide-groups": make_case(False, (3, 1, 1), 1, True, 3, widths=(16, 17)),
        "conv-all-nodes": make_case(False, (3, 1, 3), 1, False),
        "conv-5": make_case(False, (5, 5, 5), 1, True),
        "deconv-7": make_case(True, (7, 7, 7), 1, False, fine=2, widths=(2, 2)),
        "conv-5-7-2-stride-2": make_case(False, (5, 7, 2), 2, True, groups=8, widths=(1, 1)),
        "conv-stride-2": make_case(False, (3, 3, 3), 2, False),
        "conv-groups": make_case(False, (2, 2, 2), 2, True, groups=3),
        "deconv-symmetric": make_case(True, (3, 3, 3), 1, True),
        "deconv-groups": make_case(True, (3, 2, 1), 1, False, groups=2),
        "deconv-stride-2": make_case(True, (3, 3, 3), 2, True),
        "to-the-roots": make_case(False, (2, 2, 2), 2, False, fine=1),
        "deconv-few-rows": make_case(True, (3, 3, 3), 1, True, fine=1),
        "1-to-17-channels": make_case(False, (3, 3, 3), 1, False, widths=(1, 17)),
        "17-to-3-channels": make_case(False, (3, 3, 3), 1, True, widths=(17, 3)),
        "no-points": make_case(False, (3, 3, 3), 1, True, tree=build_octree([[]], 3, 1)),
        "no-points-stride-2": make_case(True, (2, 2, 2), 2, False, tree=build_octree([[]], 3, 2)),
    }
    layouts = {
        "conv": make_layout(octree_conv, 3, 27, True, stride=2),
        "deconv": make_layout(octree_deconv, 2, 8, False, kernel_size=2, stride=2),
    }
    larges = {
        "full-grid": make_case(False, (3, 3, 3), 1, False, tree=build_octree([[]], 5, 5), fine=5),
        "depthwise": make_case(False, (3, 3, 3), 1, False, 96, build_octree([[]], 5, 5), 5, (1, 1)),
    }


@pytest.mark.parametrize("extents", [*itertools.product([1, 2, 3], repeat=3)], ids=str)
def test_every_kernel_shape(extents, rng, quick_compiles):
    options = itertools.product([False, True], [1, 2], [False, True])
    cases = [make_case(transposed, extents, *rest, fine=2) for transposed, *rest in options]
    inputs, expected = zip(*(case.sample(rng) for case in cases), strict=True)

    def run_all(inputs):
        return [c.with_gradients(c.function("ffi"))(*x) for c, x in zip(cases, inputs, strict=True)]

    for case, *outcome in zip(cases, jax.jit(run_all)(inputs), expected, inputs, strict=True):
        case.check(*outcome)


@pytest.mark.numerics
@pytest.mark.parametrize(**recorded("octree"))
def test_recorded_vectors(path, implementation, quick_compiles):
    data = load(path)
    tree = build_octree(
        data["points"], data["depth"], data["full_depth"], batch_id=data["batch_id"]
    )
    for prefix in [f"conv{n}_" for n in range(data["num_convs"])] + ["dwconv0_", "dwconv1_"]:
        entry = {key.removeprefix(prefix): v for key, v in data.items() if key.startswith(prefix)}
        op = functools.partial(
            octree_deconv if entry.get("transposed") else octree_conv,
            octree=tree,
            depth=entry["depth"],
            kernel_size=[int(digit) for digit in str(entry["kernel"])],
            stride=entry["stride"],
            nonempty=bool(entry["nempty"]),
            groups=entry["x"].shape[1] if prefix.startswith("dw") else 1,
            precision="highest",
            implementation=implementation,
        )
        results = value_and_vjp(op, entry["grad_out"], entry["x"], entry["w"])
        for found, key in zip(results, ("out", "grad_x", "grad_w"), strict=True):
            (assert_equal if entry.get("exact", True) else assert_close)(found, entry[key])


@pytest.mark.parametrize("op", [octree_conv, octree_deconv])
def test_nan_in_the_cotangents_padding_is_ignored(op, implementation, rng):
    real = TREE.mask(3, True)
    x, dy = (np.where(real[:, None], normal(rng, (len(real), 2)), np.nan) for _ in range(2))
    options = {"nonempty": True, "implementation": implementation}
    function = lambda x, weight, bias: op(x, weight, TREE, 3, bias=bias, **options)  # noqa: E731
    y, dx, *others = value_and_vjp(function, dy, x, normal(rng, (27, 2, 2)), normal(rng, 2))
    assert not real.all() and not y[~real].any() and not dx[~real].any()
    assert all(np.isfinite(array).all() for array in (y, dx, *others))


@pytest.mark.parametrize("nonempty", [False, True])
def test_octrees_of_one_capacity_share_a_compilation_and_stack(nonempty, implementation, rng):
    trees = [build_octree(clouds(seed), 3, 1, capacity=PADDED) for seed in range(3)]
    x, weight = normal(rng, (TREE.num_rows(3, nonempty), 3)), normal(rng, (8, 3, 2))
    options = {"kernel_size": 2, "stride": 2, "nonempty": nonempty, "precision": "highest"}
    traces = []

    @jax.jit
    def step(tree):
        traces.append(tree)
        return octree_conv(x, weight, tree, 3, **options, implementation=implementation)

    tables = [table_from_cells(tree, 3, (2, 2, 2), 2, nonempty)[0] for tree in trees]
    expected = [sparse_reference(x, weight, table)[0] for table in tables]
    assert_close(np.stack([step(tree) for tree in trees]), expected)
    assert len(traces) == 1
    assert_close(jax.vmap(step)(stack(trees)), expected)


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        (octree_conv, {"octree": None}, TypeError, "octree must be an Octree, got NoneType"),
        (octree_conv, {"depth": 4}, ValueError, "depth must be from 0 to 3, got 4"),
        (octree_conv, {"depth": 0, "stride": 2}, ValueError, "depth must be at least 1 .*got 0"),
        (octree_deconv, {"depth": 3, "stride": 2}, ValueError, "depth must be below .*got 3"),
        (octree_conv, {"depth": 0}, ValueError, r"x must have shape \(3, Cin\).*got \(24, 4\)"),
        (octree_conv, {"kernel_size": 4}, ValueError, "kernel_size must have the extents .*got 4"),
        (octree_conv, {"kernel_size": 2}, ValueError, r"weight .*\(8, 4, Cout\).*got \(27, 4, 5\)"),
        (octree_deconv, {}, ValueError, r"weight .*\(27, Cout / groups, 4\).*got \(27, 4, 5\)"),
        (octree_conv, {"stride": 3}, ValueError, "stride must be from 1 to 2, got 3"),
        (octree_conv, {"bias": [1, 2]}, ValueError, r"bias must have shape \(5,\).*got \(2,\)"),
        (octree_conv, {"groups": 3}, ValueError, "groups must divide the 4 channels of x, got 3"),
        (octree_conv, {"nonempty": None}, TypeError, "nonempty must be a static bool, got None"),
    ],
)
def test_bad_arguments(op, changes, error, message):
    arguments = {"x": np.ones((24, 4)), "weight": np.ones((27, 4, 5)), "octree": TREE, "depth": 1}
    with pytest.raises(error, match=f"^{op.__name__}: {message}"):
        op(**(arguments | changes))
