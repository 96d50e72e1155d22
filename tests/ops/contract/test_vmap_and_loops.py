"""`vmap`, `scan` and `checkpoint`."""

import itertools

import jax
import numpy as np
import pytest

from tests.support.arrays import assert_close
from tests.support.kernels import kernel_calls, own_kernels


def test_vmap_over_each_subset_is_one_call(case, implementation, rng):
    indices = range(case.arity)
    alone = jax.jit(case.with_gradients(case.function(implementation)))
    loops = alone.lower(*case.sample(rng)[0]).as_text().count("stablehlo.while")
    subsets = (itertools.combinations(indices, count + 1) for count in indices)
    for mapped in itertools.chain(*subsets):
        inputs, expected = case.batch(rng, mapped)
        axes = tuple(0 if index in mapped else None for index in indices)
        run = case.with_gradients(jax.vmap(case.function(implementation), axes))
        lowered = jax.jit(run).lower(*inputs)
        compiled = lowered.compile()
        case.check(compiled(*inputs), case.summed(expected, mapped), inputs)
        assert lowered.as_text().count("stablehlo.while") == loops
        if implementation == "ffi":
            assert own_kernels(compiled.as_text()) == sorted(case.kernels_here)
        elif case.kernels_here:
            assert kernel_calls(compiled.as_text()) == []


@pytest.mark.transformation
def test_vmap_of_grad_on_the_last_axis(case, implementation, rng):
    inputs, expected = case.batch(rng, range(case.arity))
    run = jax.vmap(case.with_gradients(case.function(implementation)), -1)
    found = jax.jit(run)(*(np.moveaxis(array, 0, -1) for array in inputs))
    case.check(found, expected, inputs)


@pytest.mark.numerics
def test_nested_vmap(case, implementation, rng):
    """The data follows the inner axis, and every other argument the outer one."""
    (_, data, *_), _ = case.batch(rng, [0], size=2)
    (_, _, *rest), _ = case.batch(rng, range(case.arity))
    samples = [
        [case.sample(rng, args=[x, *(arg[outer] for arg in rest)]) for x in data]
        for outer in range(3)
    ]
    dy = np.array([[inputs[0] for inputs, _ in row] for row in samples])
    run = case.with_gradients(case.function(implementation))
    run = jax.vmap(jax.vmap(run, (0, 0, *[None] * len(rest))), (0, None, *[0] * len(rest)))
    for index, found in enumerate(jax.jit(run)(dy, data, *rest)):
        assert_close(found, [[expected[index] for _, expected in row] for row in samples])


def test_vmap_over_nothing(case, implementation, rng):
    (dy, data, *rest), expected = case.batch(rng, [0], size=1)
    run = jax.vmap(case.function(implementation), (0, *[None] * len(rest)))
    inputs = dy[:0], data[:0], *rest
    expected = case.summed([array[:0] for array in expected], [0])
    case.check(jax.jit(case.with_gradients(run))(*inputs), expected, inputs)


@pytest.mark.transformation
def test_scan(case, implementation, rng):
    inputs, expected = case.batch(rng, [0])

    def scanned(data, *rest):
        step = lambda _, x: (None, case.function(implementation)(x, *rest))  # noqa: E731
        return jax.lax.scan(step, None, data)[1]

    found = jax.jit(case.with_gradients(scanned))(*inputs)
    case.check(found, case.summed(expected, [0]), inputs)


@pytest.mark.transformation
def test_checkpoint(case, implementation, rng):
    inputs, expected = case.sample(rng)
    run = case.with_gradients(jax.checkpoint(case.function(implementation)))
    case.check(jax.jit(run)(*inputs), expected, inputs)
