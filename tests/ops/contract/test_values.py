"""Values and gradients in every dtype, at every edge, and from the intended kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from tests.support import skips
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.kernels import compile_as_users_do, kernel_calls, own_kernels
from tests.support.mismatches import assert_mismatches_are_refused


@pytest.mark.transformation
def test_eager(case, implementation, rng):
    inputs, expected = case.sample(rng)
    function = case.function(implementation)
    assert_close(function(*inputs[1:]), expected[0])
    case.check(case.with_gradients(function)(*inputs), expected, inputs)


@pytest.mark.transformation
def test_without_jit(case, rng):
    inputs, expected = case.sample(rng)
    with jax.disable_jit():
        found = case.with_gradients(case.function("ffi"))(*map(jnp.asarray, inputs))
    case.check(found, expected, inputs)


@pytest.mark.numerics
def test_every_dtype_under_jit(case, implementation, dtype, rng):
    inputs, expected = case.sample(rng, dtype)
    run = jax.jit(case.with_gradients(case.function(implementation)))
    case.check(run(*inputs), expected, inputs)


@pytest.mark.transformation
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_with_the_default_flags(case, implementation, name, rng):
    inputs, expected = case.sample(rng, jnp.dtype(name))
    run = jax.jit(case.with_gradients(case.function(implementation)))
    case.check(compile_as_users_do(run.lower(*inputs))(*inputs), expected, inputs)


def test_a_compiled_function_runs_again_on_new_buffers(case, rng):
    """On a GPU, XLA may replay it as a CUDA graph."""
    run = jax.jit(case.with_gradients(case.function("ffi")))
    samples = [case.sample(rng) for _ in range(4)]
    results = [run(*inputs) for inputs, _ in samples]
    for found, (inputs, expected) in zip(results, samples, strict=True):
        case.check(found, expected, inputs)


@pytest.mark.transformation
def test_float32_stays_float32_under_x64(case, implementation, x64, rng):
    inputs, expected = case.sample(rng)
    run = jax.jit(case.with_gradients(case.function(implementation)))
    case.check(run(*inputs), expected, inputs)


@pytest.mark.numerics
def test_edges_on_the_kernel(edge, dtype, rng):
    inputs, expected = edge.sample(rng, dtype)
    edge.check(jax.jit(edge.with_gradients(edge.function("ffi")))(*inputs), expected, inputs)


@pytest.mark.large
def test_large_sizes_match_the_twin(large, rng):
    """Too large for the NumPy reference."""
    for dtype in map(jnp.dtype, ("float32", "bfloat16")):
        args = large.make(rng, dtype)
        dy = normal(rng, jax.eval_shape(large.function("ffi"), *args).shape, dtype)
        kernel, twin = (jax.jit(large.with_gradients(large.function(i))) for i in ("ffi", "xla"))
        found = kernel(dy, *args)
        for array, again, expected in zip(found, kernel(dy, *args), twin(dy, *args), strict=True):
            if large.roundings == 1:  # A chain has XLA's convolutions, which promise less.
                assert_equal(array, again)
            # Both sides sum in float32, and in half precision both round.
            own = 1e-4 if array.dtype == np.float32 else 2**-8
            assert_close(array, expected, large.tolerance(dtype) or own)


@pytest.mark.one_in(2)
def test_edges_on_the_twin(edge, rng):
    inputs, expected = edge.sample(rng)
    edge.check(jax.jit(edge.with_gradients(edge.function("xla")))(*inputs), expected, inputs)


def test_compiled_gradient_calls_the_kernels(case, rng):
    inputs, _ = case.sample(rng)

    def compiled(implementation):
        run = jax.jit(case.with_gradients(case.function(implementation)))
        return run.lower(*inputs).compile().as_text()

    assert own_kernels(compiled("auto")) == sorted(case.kernels_here)
    assert not case.kernels_here or kernel_calls(compiled("xla")) == []


@pytest.mark.numerics
@pytest.mark.one_in(2)
def test_handlers_refuse_mismatched_buffers(case, rng, monkeypatch):
    if not case.kernels_here:
        pytest.skip(skips.PLAIN_JAX)
    step = case.with_gradients(case.function("ffi"))
    assert_mismatches_are_refused(step, case.sample(rng)[0], case.free_axes, monkeypatch)


@pytest.mark.transformation
def test_checkify_finds_no_fault(case, implementation, rng):
    """On finite input: some cases put NaN on padding, which is a fault to checkify."""
    args = [np.nan_to_num(arg) for arg in case.make(rng, np.dtype(np.float32))]
    inputs, expected = case.sample(rng, args=args)
    run = case.with_gradients(case.function(implementation))
    error, found = jax.jit(checkify.checkify(run, checkify.all_checks))(*inputs)
    assert error.get() is None
    case.check(found, expected, inputs)
