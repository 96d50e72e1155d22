"""GroupNorm + SiLU on input that is hard for float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import group_norm_silu
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp, wide
from tests.support.ops.group_norm import make_case, reference


def test_the_reference_against_finite_differences(rng):
    args = make_case((2, 3, 4), 2).make(rng, np.dtype(np.float64))
    y, vjp = reference(*args, num_groups=2)
    dy = rng.standard_normal(y.shape)
    for index, gradient in enumerate(vjp(dy)):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        high, low = (
            reference(*args[:index], args[index] + s, *args[index + 1 :], num_groups=2)[0]
            for s in (step, -step)
        )
        np.testing.assert_allclose(np.vdot(high - low, dy) / 2, np.vdot(gradient, step), rtol=1e-6)


def test_hessian_against_finite_differences(x64, rng):
    case = make_case((2, 3, 4), 2)
    args = case.make(rng, np.dtype(np.float64))
    slope = jax.jit(jax.grad(lambda args: jnp.sin(case.op(*args, implementation="ffi")).sum()))
    steps = tuple(rng.standard_normal(arg.shape) for arg in args)
    high, low = (
        slope(jax.tree.map(lambda a, s, h=h: a + h * s, args, steps)) for h in (1e-6, -1e-6)
    )
    for found, up, down in zip(jax.jvp(slope, [args], [steps])[1], high, low, strict=True):
        assert_close(found, (up - down) / 2e-6, 1e-7)


@pytest.mark.numerics
@pytest.mark.parametrize("where", ["x", "shift"])
def test_a_mean_of_a_thousand_deviations(where, implementation, rng):
    case = make_case((2, 70, 50, 24), 3)
    x, scale, bias, shift = case.make(rng, np.dtype(np.float32))
    x, shift = (x / 2 + 1000, shift / 9) if where == "x" else (x / 2, shift / 9 + 1000)
    inputs, expected = case.sample(rng, args=(x, scale, bias, shift))
    results = jax.jit(case.with_gradients(case.function(implementation)))(*inputs)
    for found, wanted in zip(results, expected, strict=True):
        assert_close(found, wanted, 1e-3)


@pytest.mark.numerics
@pytest.mark.parametrize("border", [np.s_[:, 0, 0], np.s_[:, :, 0], np.s_[:, :, ::63]], ids=str)
def test_a_flat_image_with_a_border(border, rng):
    case = make_case((1, 16, 64, 32), 4, shift=False)
    x, scale, bias = case.make(rng, np.dtype(np.float32))
    x[:], x[border] = 0.3, 1.7
    inputs, expected = case.sample(rng, args=(x, scale, bias))
    case.check(case.with_gradients(case.function("ffi"))(*inputs), expected, inputs)


@pytest.mark.numerics
def test_constant_input_with_a_large_shift(implementation):
    x, shift = np.full((1, 9, 4), 0.1, np.float32), np.full((1, 4), 1000, np.float32)
    options = {"num_groups": 2, "shift": shift, "implementation": implementation}
    assert_equal(group_norm_silu(x, [1] * 4, [0] * 4, **options), np.zeros(x.shape))


@pytest.mark.numerics
@pytest.mark.parametrize("value", [0, 0.1, -12345.678])
def test_constant_input(value, implementation, rng):
    case = make_case((1, 999, 21), 3, shift=False)
    x, scale, bias = case.make(rng, np.dtype(np.float32))
    inputs, expected = case.sample(rng, args=(np.full_like(x, value), scale, bias))
    y, dx, dscale, dbias = case.with_gradients(case.function(implementation))(*inputs)
    assert_equal(dscale, np.zeros(21))
    for found, wanted in zip((y, dx, dbias), (*expected[:2], expected[3]), strict=True):
        assert_close(found, wanted)


@pytest.mark.numerics
@pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
def test_silu_over_its_whole_range(dtype):
    """Relative to each value, so that the exponential's tails are checked too."""
    z = np.concatenate([np.linspace(-80, 80, 1281), [-1e4, -800, 800, 1e4]]).astype(wide(dtype))
    x = np.zeros((1, 2, z.size), wide(dtype))
    op = functools.partial(group_norm_silu, x, np.ones_like(z), num_groups=1)
    y, dz = value_and_vjp(op, np.ones_like(x), z)
    expected, vjp = reference(x, np.ones_like(z), z, num_groups=1)
    tolerance = 1e-13 if dtype == np.float64 else 1e-5
    np.testing.assert_allclose(y, expected, rtol=tolerance, atol=1e-300)
    np.testing.assert_allclose(dz, vjp(f64(x) + 1)[2], rtol=0, atol=tolerance)


@pytest.mark.numerics
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e25])
def test_a_value_whose_square_is_not_finite_stays_in_its_group(value, implementation, rng):
    x = normal(rng, (2, 5, 6))
    x[1, 3, 4] = value
    y = group_norm_silu(x, [1] * 6, [0] * 6, num_groups=3, implementation=implementation)
    expected = np.zeros(x.shape, bool)
    expected[1, :, 4:] = True
    assert_equal(np.isnan(y), expected)


def test_only_the_input_and_small_arrays_are_saved():
    x, ones = jnp.ones((2, 1000, 32)), jnp.ones(32)
    _, vjp = jax.vjp(group_norm_silu, x, ones, ones)
    assert sum(leaf.size for leaf in jax.tree.leaves(vjp)) <= x.size + (2 + 2 * 4) * 32


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 4), int)}, TypeError, "x must have dtype .*got int64"),
        ({"x": np.ones(4)}, ValueError, r"x must have shape \(N, \*spatial, C\), got \(4,\)"),
        ({"scale": np.ones(3)}, ValueError, r"scale must have shape \(4,\).*got \(3,\)"),
        ({"bias": 0}, ValueError, r"bias must have shape \(4,\).*got \(\)"),
        ({"shift": np.ones(4)}, ValueError, r"shift must have shape \(2, 4\).*got \(4,\)"),
        ({"num_groups": 3}, ValueError, "num_groups must divide the 4 channels, got 3"),
        ({"num_groups": 0}, ValueError, "num_groups must be at least 1, got 0"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be positive and finite, got -1.0"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 3, 4)), "scale": [1] * 4, "bias": [0] * 4, "num_groups": 2}
    with pytest.raises(error, match=f"^group_norm_silu: {message}"):
        group_norm_silu(**(arguments | changes))
