"""Making and comparing arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def wide(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def f64(array):
    return np.asarray(array).astype(np.float64)


def normal(rng, shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def assert_close(found, expected, tolerance=None):
    """Within `tolerance` of the largest expected value, beside one rounding to half precision."""
    dtype, found, expected = found.dtype, f64(found), f64(expected)
    assert found.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-12 if dtype == np.float64 else 1e-5
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute, relative = tolerance * largest, 0
    if dtype.itemsize == 2:
        relative = float(jnp.finfo(dtype).eps) / 2
        absolute += float(jnp.finfo(dtype).smallest_subnormal)
    np.testing.assert_allclose(found, expected, rtol=relative, atol=absolute)


def assert_equal(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_array_equal(f64(found), f64(expected))


def refused(message):
    """An error of ours, raised at once or by a compiled program. Read the result in its body."""
    return pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message)


def value_and_vjp(function, cotangent, *args):
    value, vjp = jax.vjp(function, *args)
    return value, *vjp(cotangent)
