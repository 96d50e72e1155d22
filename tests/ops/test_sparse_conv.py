import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import sparse_conv
from tests.support.contract import Case, Contract
from tests.support.helpers import (
    GATHER,
    assert_close,
    assert_equal,
    f64,
    has_tf32,
    normal,
    value_and_vjp,
)
from tests.support.sharding import Layout

KERNELS = "sparse_conv_forward", "sparse_conv_transposed", "sparse_conv_weight_gradient"
# The rows of x: an entry beyond them is absent.
FREE_AXES = dict(zip(KERNELS, ({(0, -2)}, {(3, -2)}, {(0, -2)}), strict=True))


def reference(x, weight, table):
    x, weight = f64(x), f64(weight)
    rows = [np.flatnonzero((column >= 0) & (column < len(x))) for column in table.T]
    y = np.zeros((len(table), weight.shape[2]))
    for tap, used in enumerate(rows):
        y[used] += x[table[used, tap]] @ weight[tap]

    def vjp(dy):
        dx, dweight = np.zeros_like(x), np.zeros_like(weight)
        for tap, used in enumerate(rows):
            np.add.at(dx, table[used, tap], dy[used] @ weight[tap].T)
            dweight[tap] = x[table[used, tap]].T @ dy[used]
        return dx, dweight

    return y, vjp


def make_case(x_rows, y_rows, taps, x_channels, y_channels, weight_dtype=None):
    def make(rng, dtype):
        table = rng.integers(-x_rows // 2 - 1, x_rows * 3 // 2 + 1, (y_rows, taps), np.int32)
        own = weight_dtype if weight_dtype and dtype.itemsize == 2 else dtype
        weight = normal(rng, (taps, x_channels, y_channels), own)
        return normal(rng, (x_rows, x_channels), dtype), weight, table

    op = functools.partial(sparse_conv, precision="highest")
    return Case(op, make, reference, (0, 1), KERNELS, free_axes=FREE_AXES)


def make_stack(rng, members, _):
    table = rng.integers(-5, 12, (members, 8, 4), np.int32)
    return normal(rng, (members, 10, 6)), normal(rng, (4, 6, 2)), table


def convolve_stack(*arrays, implementation):
    op = functools.partial(sparse_conv, precision="highest", implementation=implementation)
    return jax.vmap(op, (0, None, 0))(*arrays)


PTX = [
    ("Convolve|SumWeightGradient", 24, [GATHER]),
    (r"Convolve\w*8BFloat16", 3, [r"mma\S*m16n8k16\S*\.bf16\.bf16", "ldmatrix"]),
    (r"Convolve\w*7Float16", 3, [r"mma\S*m16n8k16\S*\.f16\.f16", "ldmatrix"]),
    (r"Convolve\w*IfLb0E", 3, [r"mma\S*m16n8k8\S*\.tf32\.tf32", "ldmatrix"]),
    (r"SumWeightGradient\w*Float16", 6, [r"mma\S*m16n8k16", r"ldmatrix\S*\.trans"]),
    (r"SumWeightGradient\w*IfLb0E", 3, [r"mma\S*m16n8k8\S*\.tf32\.tf32"]),
]


class TestContract(Contract):
    cases = {"table": make_case(22, 31, 5, 6, 7, np.float32)}
    edges = {
        "more-blocks-than-outputs": make_case(1500, 3, 40, 9, 11),
        "few-rows": make_case(30, 3, 700, 2, 19, np.float32),
        "few-rows-in-parts": make_case(30, 3, 3100, 2, 19, np.float32),
        "few-rows-and-one-channel-out": make_case(7, 5, 2100, 19, 1),
        "few-rows-and-two-channels-out": make_case(7, 100, 1030, 2, 2),
        "few-rows-and-four-channels-out": make_case(30_000, 6, 9, 3, 4),
        "few-rows-beside-those-of-x": make_case(9000, 40, 3, 3, 2),
        "one-channel": make_case(50, 40, 3, 1, 1),
        "many-blocks": make_case(1500, 2700, 27, 3, 17),
        "many-repeats": make_case(2, 700, 2, 17, 3, np.float32),
        "whole-panels": make_case(300, 300, 10, 64, 64),
        "wide": make_case(90, 70, 2, 261, 137),
        "short-rows": make_case(60, 130, 3, 12, 150),
        "many-splits": make_case(40, 4500, 1, 5, 3),
        "many-taps": make_case(300, 520, 37, 8, 40),
        "many-tiles": make_case(9000, 9001, 1, 4, 2),
        "no-x-rows": make_case(0, 5, 3, 4, 4),
        "no-y-rows": make_case(5, 0, 3, 4, 4),
        "no-taps": make_case(5, 6, 0, 4, 4),
        "no-x-channels": make_case(5, 6, 3, 0, 4),
        "no-y-channels": make_case(5, 6, 3, 4, 0),
        # On the CPU, small cases of up to 32 rows have kernels of their own.
        "many-rows-and-no-x-rows": make_case(0, 40, 3, 4, 4),
        "many-rows-and-no-taps": make_case(5, 40, 0, 4, 4),
        "many-rows-and-no-x-channels": make_case(5, 40, 3, 0, 4),
        "many-rows-and-no-y-channels": make_case(5, 40, 3, 4, 0),
    }
    layouts = {"stack": Layout(convolve_stack, make_stack, "i,,i->i", shared_gradients=1)}
    larges = {
        "narrow": make_case(100_000, 90_001, 27, 32, 32),
        "wide": make_case(9_000, 9_001, 27, 256, 192),
    }


@pytest.mark.numerics
@pytest.mark.parametrize(("copies", "outs"), [(1, 1), (1, 2), (1, 5), (20, 5)])
def test_any_entry_is_safe_and_unused_rows_may_hold_nan(copies, outs, implementation, rng):
    table = np.tile(np.int32([[0, -(2**31), 2**31 - 1], [-1, 3, -3], [2, 2, -2]]), (copies, 1))
    x, weight, dy = normal(rng, (3, 4)), normal(rng, (3, 4, outs)), normal(rng, (len(table), outs))
    x[1] = dy[1::3] = np.nan
    y, vjp = reference(x, weight, table)
    op = functools.partial(
        sparse_conv, neighbors=table, precision="highest", implementation=implementation
    )
    for found, expected in zip(value_and_vjp(op, dy, x, weight), (y, *vjp(dy)), strict=True):
        assert np.isfinite(expected).all()
        assert_close(found, expected)


@pytest.mark.parametrize(
    "sizes",
    [
        *(
            pytest.param(sizes, marks=pytest.mark.numerics)
            for sizes in [(40, 50, 27, 3, 5), (700, 1300, 3, 40, 64), (150, 140, 2, 136, 130)]
        ),
        *(
            pytest.param((20_000, 20_001, 27, width, width), marks=pytest.mark.large)
            for width in (32, 64, 128)
        ),
    ],
    ids=str,
)
def test_default_precision(sizes, rng):
    """On CUDA this is TF32, whose 11 bits hold these inputs exactly."""
    case = make_case(*sizes)
    x, weight, table = case.make(rng, np.dtype(np.float32))
    x, weight, dy = (np.round(a * 64) / 64 for a in (x, weight, normal(rng, (sizes[1], sizes[4]))))
    y, vjp = reference(x, weight, table)
    op = functools.partial(sparse_conv, neighbors=table)
    for found, expected in zip(value_and_vjp(op, dy, x, weight), (y, *vjp(f64(dy))), strict=True):
        assert_close(found, expected)


def positive(rng, shape, dtype):
    """Every type holds these exactly, so only the sums can be off, and no errors cancel."""
    return rng.uniform(0.01, 0.5, shape).astype(jnp.bfloat16).astype(dtype)


def check_long_sums(x, weight, table, dy, tolerance=None):
    y, vjp = reference(x, weight, table)
    run = jax.jit(functools.partial(value_and_vjp, functools.partial(sparse_conv, neighbors=table)))
    for found, expected in zip(run(dy, x, weight), (y, *vjp(f64(dy))), strict=True):
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    ("rows", "taps", "channels", "features", "weights"),
    [
        *(
            pytest.param(*case, marks=pytest.mark.numerics)
            for case in [
                (12_001, 9, 5, "float32", "float32"),
                (12_001, 9, 5, "bfloat16", "float32"),
                (6001, 4, 34, "float16", "float32"),  # With few taps, blocks share out the rows.
                (2101, 5, 66, "bfloat16", "bfloat16"),  # The widest tile.
            ]
        ),
        pytest.param(1_000_001, 27, 32, "float32", "float32", marks=pytest.mark.large),
        pytest.param(1_000_001, 27, 32, "bfloat16", "float32", marks=pytest.mark.large),
    ],
)
def test_a_weight_gradient_over_many_rows_does_not_drift(
    rows, taps, channels, features, weights, rng
):
    """Tensor cores truncate. One tap has every row, one has a tenth, and the rest have none."""
    table = np.full((rows, taps), -1, np.int32)
    table[:, 1], table[::10, 2] = rng.permutation(rows), np.arange(0, rows, 10)
    x, dy = (positive(rng, (rows, channels), jnp.dtype(features)) for _ in range(2))
    check_long_sums(x, positive(rng, (taps, channels, channels), jnp.dtype(weights)), table, dy)


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        pytest.param((3, 3, 1, 20_001, 14), "float32", id="channels"),
        pytest.param((3, 3, 80, 900, 6), "float32", id="taps"),
        pytest.param((1, 1500, 1, 3, 14), "float32", id="repeats"),
        pytest.param((3, 3, 1, 8300, 66), "float16", id="widest-tile"),
    ],
)
def test_a_result_of_many_terms_does_not_drift(sizes, name, rng):
    """Tensor cores sum 4096 terms at a time, which may lose a tenth of TF32's rounding."""
    x_rows, y_rows, taps, x_channels, y_channels = sizes
    shapes = (x_rows, x_channels), (taps, x_channels, y_channels), (y_rows, y_channels)
    x, weight, dy = (positive(rng, shape, jnp.dtype(name)) for shape in shapes)
    table = rng.integers(x_rows, size=(y_rows, taps), dtype=np.int32)
    check_long_sums(x, weight, table, dy, tolerance=2**-11 / 10)


@pytest.mark.numerics
def test_a_long_sum_in_float16_may_pass_its_range_and_keeps_an_infinity():
    x = np.float16([[200, 1, 1]] * 1500 + [[-200, 1, 1]] * 1499)
    x[5, 1] = np.inf
    table = np.full((len(x), 9), -1, np.int32)
    table[:, 0] = np.arange(len(x))
    op = functools.partial(sparse_conv, x, neighbors=table)
    _, dweight = value_and_vjp(op, np.ones((len(x), 1), x.dtype), np.ones((9, 3, 1), x.dtype))
    assert_equal(dweight[0, :, 0], np.float16([200, np.inf, 2999]))


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("precision", "default", "exact"),
    [
        (None, None, False),
        ("high", "highest", False),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, None, False),
        (None, "highest", True),
        ("float32", None, True),
        ((jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGHEST), None, True),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, None, True),
    ],
    ids=str,
)
def test_precision_chooses_between_tf32_and_exact(precision, default, exact):
    value, one = np.float32([[1 + 2**-11 + 2**-13]]), np.ones((1, 1, 1), np.float32)
    with jax.default_matmul_precision(default):
        op = functools.partial(sparse_conv, neighbors=[[0]], precision=precision)
        y, dx, dweight = value_and_vjp(op, value, value, one)
    # TF32 rounds it up, where truncation would give 1.
    seen = value.item() if exact or not has_tf32() else 1 + 2**-10
    assert y.item() == dx.item() == seen and dweight.item() == np.float32(seen**2)


def test_other_integer_tables_do_not_wrap(implementation):
    op = functools.partial(
        sparse_conv, np.float32([[1], [2]]), np.ones((2, 1, 1)), implementation=implementation
    )
    for table in ([[1, 2**32]], np.uint32([[1, 2**32 - 1]]), jnp.int8([[1, -1]])):
        assert_equal(op(table), [[2]])
    with jax.enable_x64(True):
        assert_equal(jax.jit(op)(np.int64([[1, 2**32]])), [[2]])


@pytest.mark.parametrize(
    "precision", ["float32", jax.lax.Precision.HIGH, ("highest", "default")], ids=str
)
def test_precision_takes_what_lax_takes(precision, implementation):
    options = {"precision": precision, "implementation": implementation}
    assert_equal(sparse_conv(np.ones((1, 2)), np.ones((1, 2, 1)), [[0]], **options), [[2]])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, r"x must have shape \(N, Cin\), got \(4,\)"),
        ({"x": np.ones((4, 2), int)}, TypeError, "x must have dtype .*got int64"),
        ({"weight": np.ones((3, 5, 5))}, ValueError, r"weight .*\(3, 2, Cout\).*got \(3, 5, 5\)"),
        ({"neighbors": np.ones((6, 3))}, TypeError, "neighbors must have an integer .*got float64"),
        ({"neighbors": [1, 2]}, ValueError, r"neighbors must have shape \(M, K\), got \(2,\)"),
        ({"precision": "best"}, ValueError, "precision must be None or .*got 'best'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((4, 2)), "weight": np.ones((3, 2, 5)), "neighbors": [[0, 1, 2]]}
    with pytest.raises(error, match=f"^sparse_conv: {message}"):
        sparse_conv(**(arguments | changes))
