"""Convolution by a table: odd tables, precision and long sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import sparse_conv
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.kernels import has_tf32
from tests.support.ops.sparse_conv import (
    make_case,
    reference,
)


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
