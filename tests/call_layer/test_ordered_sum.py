"""The sum that gives the gradients of shared arrays."""

import jax
import numpy as np
import pytest

from jax_ops._core.ffi import batched_with, ordered_sum
from tests.support.arrays import assert_close, f64, normal, wide
from tests.support.kernels import kernel_calls
from tests.support.mismatches import assert_mismatches_are_refused

pytestmark = [pytest.mark.numerics, pytest.mark.usefixtures("quick_compiles")]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 3), range(1)),
        ((3, 65, 2, 19), range(1, 3)),
        ((4200, 3), range(1)),
        ((2, 2051), range(1)),
        ((7, 130), range(1, 2)),
        ((0, 5), range(1)),
        ((4, 0), range(1)),
    ],
)
def test_against_float64(shape, axes, dtype, rng):
    x = normal(rng, shape, dtype)
    total = jax.jit(lambda x: ordered_sum(x, axes))(x)
    assert total.dtype == wide(dtype)
    assert_close(total, f64(x).sum(tuple(axes), keepdims=True))


def test_many_like_terms_do_not_drift():
    assert_close(ordered_sum(np.full((300_000, 1), 1.1, np.float32), range(1)), [[330_000]])


def test_it_sums_the_gradient_of_an_array_that_nested_vmaps_share(rng):
    shared, weights = normal(rng, 4), normal(rng, (3, 5, 4))

    def loss(shared):
        return jax.vmap(jax.vmap(lambda w: w * batched_with(shared, w)))(weights).sum()

    gradient = jax.jit(jax.grad(loss))
    assert kernel_calls(gradient.lower(shared).compile().as_text()) == ["ordered_sum"] * 2
    assert_close(gradient(shared), f64(weights).sum((0, 1)))


def test_the_handler_refuses_mismatched_buffers(monkeypatch):
    free_axes = {"ordered_sum": {(0, -2)}}  # The summed axis.
    x = np.ones((4, 5, 6), np.float32)
    assert_mismatches_are_refused(
        lambda x: ordered_sum(x, range(1, 2)), [x], free_axes, monkeypatch
    )
