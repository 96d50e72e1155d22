"""Forward mode and second derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.arrays import assert_close, normal


def test_forward_mode_on_the_twin(case, x64, rng):
    (dy, *args), (_, *gradients) = case.sample(rng, np.float64)
    for index, gradient in zip(case.differentiable, gradients, strict=True):
        tangent = normal(rng, args[index].shape, np.float64)

        def function(arg, index=index):
            return case.op(*args[:index], arg, *args[index + 1 :], implementation="xla")

        _, change = jax.jvp(function, [args[index]], [tangent])
        np.testing.assert_allclose(np.vdot(change, dy), np.vdot(gradient, tangent), rtol=1e-9)


@pytest.mark.transformation
def test_second_derivatives_match_the_twin(case, x64, rng):
    (_, *args), _ = case.sample(rng, np.float64)
    point = [args[index] for index in case.differentiable]
    direction = [normal(rng, array.shape, np.float64) for array in point]

    def products(implementation):
        def loss(moving):
            given = dict(zip(case.differentiable, moving, strict=True))
            filled = (given.get(index, arg) for index, arg in enumerate(args))
            return jnp.sin(case.op(*filled, implementation=implementation)).sum()

        def slope(moving):
            return sum(map(jnp.vdot, jax.grad(loss)(moving), direction))

        both = lambda at: jax.jvp(jax.grad(loss), [at], [direction])[1] + jax.grad(slope)(at)  # noqa: E731
        return jax.jit(both)(point)

    for found, expected in zip(products("ffi"), products("xla"), strict=True):
        assert_close(found, expected, 1e-10)


@pytest.mark.transformation
def test_mixed_second_derivatives(case, x64, rng):
    """Forward mode along one argument, of the gradient for another."""
    (_, *args), _ = case.sample(rng, np.float64)
    first, last = case.differentiable[0], case.differentiable[-1]
    for inner, outer in {(first, last), (last, first)}:
        tangent = normal(rng, args[outer].shape, np.float64)

        def product(implementation, inner=inner, outer=outer, tangent=tangent):
            def loss(*args):
                return jnp.sin(case.op(*args, implementation=implementation)).sum()

            def gradient(moving):
                return jax.grad(loss, inner)(*args[:outer], moving, *args[outer + 1 :])

            return jax.jit(lambda at: jax.jvp(gradient, [at], [tangent])[1])(args[outer])

        assert_close(product("ffi"), product("xla"), 1e-10)


@pytest.mark.transformation
def test_hessians_with_scan_match_those_on_the_twin(case, x64, rng):
    """On a plane through all the arguments, so that the Hessian is small."""
    (_, *args), _ = case.sample(rng, np.float64)
    planes = {i: normal(rng, (*args[i].shape, 2), np.float64) / 99 for i in case.differentiable}
    points, weights = np.array([[0.5, -1], [0.25, 0.75]]), np.array([1.0, 2.0])

    def loss(at, implementation):
        moved = (x + planes[i] @ at if i in planes else x for i, x in enumerate(args))
        return jnp.sin(case.op(*moved, implementation=implementation)).sum()

    def scanned(shift, implementation):
        return weights @ jax.lax.map(lambda at: loss(at + shift, implementation), points)

    plain = jax.jit(jax.hessian(functools.partial(loss, implementation="xla")))
    expected = np.stack([plain(at) for at in points])
    assert np.abs(expected).min() > 0
    inside = functools.partial(jax.hessian(loss), implementation="ffi")
    assert_close(jax.lax.map(inside, points), expected, 1e-10)
    # A chain of kernels takes long to compile, and its parts' twins have their own tests.
    for implementation in ("ffi", "xla")[: 1 + (case.roundings == 1)]:
        outside = jax.jit(jax.hessian(scanned), static_argnums=1)(np.zeros(2), implementation)
        assert_close(outside, np.tensordot(weights, expected, 1), 1e-10)
