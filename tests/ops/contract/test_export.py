"""Exporting, and lowering for other platforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core.ffi import backends
from tests.support.arrays import assert_close
from tests.support.kernels import kernel_calls, own_kernels


@pytest.mark.transformation
def test_export_round_trip(case, rng):
    inputs, expected = case.sample(rng)
    run = jax.jit(case.with_gradients(case.function("auto")))
    exported = jax.export.export(run, disabled_checks=jax_ops.export_checks())(*inputs)
    case.check(jax.export.deserialize(exported.serialize()).call(*inputs), expected, inputs)


@pytest.mark.transformation
@pytest.mark.cuda_module
def test_export_for_two_platforms(case, rng):
    inputs, expected = case.sample(rng)
    run = jax.jit(case.with_gradients(case.function("auto")))
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": jax_ops.export_checks()}
    case.check(jax.export.export(run, **options)(*inputs).call(*inputs), expected, inputs)


@pytest.mark.transformation
@pytest.mark.cuda_module
def test_lowering_for_cuda_finds_its_kernels(case, rng):
    inputs, _ = case.sample(rng)
    called = set(own_kernels(lowered_for("cuda", case, "ffi", inputs)))
    assert set(case.kernels) == called <= set(backends.BACKENDS["cuda"].module.handlers)


@pytest.mark.transformation
def test_other_platforms_get_plain_jax(case, rng):
    inputs, _ = case.sample(rng)
    assert kernel_calls(lowered_for("tpu", case, "auto", inputs)) == []
    if case.kernels:
        with pytest.raises(ValueError, match="must be 'auto' or 'xla' on tpu, where"):
            lowered_for("tpu", case, "ffi", inputs)


def lowered_for(platform, case, implementation, inputs):
    traced = jax.jit(case.with_gradients(case.function(implementation))).trace(*inputs)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def export_with_a_symbol(step, args, size):
    """For every axis of that size."""
    (symbol,) = jax.export.symbolic_shape("symbol")
    shapes = ([symbol if n == size else n for n in arg.shape] for arg in args)
    export = jax.export.export(jax.jit(step), disabled_checks=jax_ops.export_checks())
    return export(*map(jax.ShapeDtypeStruct, shapes, (arg.dtype for arg in args)))


@pytest.mark.transformation
def test_a_symbolic_shape_works_or_is_named(case, implementation, rng):
    """Each axis of the data in turn. The case says which of them work without a kernel."""
    args = case.make(rng, np.dtype(np.float32))
    function = case.function(implementation)

    def step(*args):
        return case.with_gradients(function)(jnp.cos(function(*args)), *args)

    for axis, size in enumerate(args[0].shape):
        if axis not in case.symbolic:
            with pytest.raises(ValueError, match=r"(needs static shapes|must ).*symbol"):
                export_with_a_symbol(step, args, size)
        elif implementation == "ffi" and case.kernels_here and not case.repeats_a_result:
            kernels = "|".join(case.kernels_here)
            with pytest.raises(ValueError, match=f"({kernels}) needs static shapes.*symbol"):
                export_with_a_symbol(step, args, size)
        else:
            exported = export_with_a_symbol(step, args, size)
            y, vjp = case.reference(*args)
            case.check(exported.call(*args), (y, *vjp(np.cos(y))), (args[0], *args))
            # The same program takes another size.
            less = [arg[tuple(slice(n - (n == size)) for n in arg.shape)] for arg in args]
            jax.tree.map(assert_close, exported.call(*less), jax.jit(step)(*less))
