"""The masked batch norm's kernels. tests/octree/test_octree_networks.py has its layers."""

import functools

import jax
import numpy as np
import pytest

from tests.support.arrays import assert_close, normal
from tests.support.ops.batch_norm import (
    CASES,
    batch_norm,
    make_case,
)
from tests.support.sharding import collectives, mesh_of, with_gradients


def test_the_reference_against_finite_differences(rng):
    for train in (True, False):
        case = make_case((9, 4), train=train)
        (dy, *args), (_, *gradients) = case.sample(rng, np.float64)
        for index, gradient in zip(case.differentiable, gradients, strict=True):
            step = 1e-6 * rng.standard_normal(gradient.shape)
            high, low = (
                case.reference(*args[:index], args[index] + own, *args[index + 1 :])[0]
                for own in (step, -step)
            )
            np.testing.assert_allclose(np.vdot(high - low, dy) / 2, np.vdot(gradient, step), 1e-6)


@pytest.mark.numerics
def test_padding_may_hold_anything_and_a_large_mean_costs_no_variance(implementation, rng):
    case = make_case((3000, 20), relu=False)
    x, mask, vectors, residual = case.make(rng, np.dtype(np.float32))
    inputs, expected = case.sample(rng, args=(x + 2000, mask, vectors, residual))
    for index in (0, 1, 4):
        inputs[index][~mask] = np.nan
    found = jax.jit(case.with_gradients(case.function(implementation)))(*inputs)
    for array, wanted in zip(found, expected, strict=True):
        assert_close(array, wanted, 1e-4)  # float32 holds the mean to 3e-5 deviations.


def test_a_nan_passes_the_relu(implementation):
    x, vectors = np.float32([[np.nan], [-1], [np.nan]]), np.float32([[1], [0], [0], [1]])
    y = batch_norm(x, np.arange(3) < 2, vectors, relu=True, implementation=implementation)
    np.testing.assert_array_equal(y, [[np.nan], [0], [0]])


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", CASES)
def test_forward_mode_on_the_kernel(name, x64, rng):
    case = CASES[name]
    (dy, x, mask, *rest), (_, *gradients) = case.sample(rng, np.float64)
    tangents = [normal(rng, array.shape, np.float64) for array in gradients]

    def op(x, *rest):
        return case.op(x, mask, *rest, implementation="ffi")

    _, change = jax.jit(lambda *both: jax.jvp(op, *both))([x, *rest], tangents)
    np.testing.assert_allclose(np.vdot(change, dy), sum(map(np.vdot, gradients, tangents)), 1e-9)
    (again,) = jax.linear_transpose(jax.vjp(op, x, *rest)[1], dy)(tuple(tangents))
    assert_close(again, change)


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("kind", ["vmap", "Auto", "Explicit", "Manual"])
def test_statistics_across_devices(kind, rng):
    """One device has no real row."""
    case, mask = make_case((4, 9, 5)), np.arange(9) < np.array([[9], [0], [1], [5]])
    x, _, *rest = case.make(rng, np.dtype(np.float32))
    inputs, expected = case.sample(rng, args=(x, mask, *rest))
    op, specs = case.function("ffi"), [jax.P("a"), jax.P("a"), jax.P(), jax.P("a")]
    named = functools.partial(op, axis_name="a")
    if kind == "vmap":
        y, gradients = with_gradients(jax.vmap(named, (0, 0, None, 0), axis_name="a"))(*inputs)
    else:
        with jax.set_mesh(mesh_of("Explicit" if kind == "Explicit" else "Auto")):
            if kind == "Manual":
                op = jax.shard_map(named, in_specs=tuple(specs), out_specs=jax.P("a"))
            inputs = list(map(jax.device_put, inputs, [jax.P("a"), *specs]))
            compiled = jax.jit(with_gradients(op)).lower(*inputs).compile()
            y, gradients = compiled(*inputs)
        assert set(collectives(compiled)) == {"all-reduce"}
    case.check([y, *gradients], expected, inputs)


@pytest.mark.transformation
@pytest.mark.usefixtures("quick_compiles")
def test_the_twin_exports_without_a_waiver_for_any_number_of_rows(rng):
    case = make_case((7, 3), residual=False)
    (_, *args), (expected, *_) = case.sample(rng)
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = (rows, 3), (rows,), (2, 3)
    types = map(jax.ShapeDtypeStruct, shapes, (arg.dtype for arg in args))
    assert_close(jax.export.export(jax.jit(case.function("xla")))(*types).call(*args), expected)
