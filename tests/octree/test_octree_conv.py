"""Octree convolutions: every shape of kernel, the recorded vectors and padding."""

import functools
import itertools

import jax
import numpy as np
import pytest

from jax_ops import build_octree, octree_conv, octree_deconv
from jax_ops.octree import stack
from tests.support.arrays import assert_close, assert_equal, normal, value_and_vjp
from tests.support.data import load, recorded
from tests.support.octrees import PADDED, TREE, clouds, table_from_cells
from tests.support.ops.octree_conv import make_case
from tests.support.ops.sparse_conv import reference as sparse_reference


@pytest.mark.parametrize("extents", [*itertools.product([1, 2, 3], repeat=3)], ids=str)
@pytest.mark.one_in(3)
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
