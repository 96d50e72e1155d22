"""The masked batch norm's kernels. tests/test_octree_networks.py has its layers."""

import functools

import jax
import numpy as np
import pytest

from jax_ops._ops.batch_norm import op as batch_norm_op
from tests.support.contract import Case, Contract
from tests.support.helpers import WIDE_LOAD, WIDE_STORE, assert_close, f64, normal, wide
from tests.support.sharding import Layout, collectives, mesh_of, with_gradients

MOMENTS = ("batch_norm_moments",) * 2
KERNELS = "batch_norm_forward", "batch_norm_gradient_sums", "batch_norm_backward"
EPSILON = 1e-3


def batch_norm(x, mask, vectors, residual=None, *, relu, implementation, axis_name=None):
    """`vectors` has the scale and the bias, and for evaluation the mean and the variance."""
    options = batch_norm_op.Options(implementation, axis_name, relu, residual is not None)
    scale, bias, *given = vectors
    given = batch_norm_op.Statistics(*given) if given else None
    y, _ = batch_norm_op.batch_norm(x, mask, scale, bias, residual, given, EPSILON, options=options)
    return y


def reference(x, mask, vectors, residual=None, *, relu):
    scale, bias, *given = f64(vectors)
    rows, count = f64(x)[mask], max(mask.sum(), 1)
    mean = given[0] if given else rows.sum(0) / count
    deviation = np.sqrt((given[1] if given else ((rows - mean) ** 2).sum(0) / count) + EPSILON)
    normalised = (rows - mean) / deviation
    z = normalised * scale + bias + (0 if residual is None else f64(residual)[mask])

    def spread(values):
        whole = np.zeros(x.shape)
        whole[mask] = values
        return whole

    def vjp(dy):
        dz = dy[mask] * (z > 0 if relu else 1)
        dscale, dbias, gain = (dz * normalised).sum(0), dz.sum(0), scale / deviation
        dx = gain * (dz if given else dz - (dbias + normalised * dscale) / count)
        of_given = [-gain * dbias, -gain * dscale / (2 * deviation)] if given else []
        gradients = spread(dx), np.stack([dscale, dbias, *of_given])
        return gradients if residual is None else (*gradients, spread(dz))

    return spread(np.maximum(z, 0) if relu else z), vjp


def make_case(shape, residual=True, relu=True, train=True, real=0.7):
    def make(rng, dtype):
        x, mask = normal(rng, shape, np.float64) * 2 + 1, rng.random(shape[:-1]) < real
        vectors = normal(rng, (2 if train else 4, shape[-1]), wide(dtype))
        vectors[3:] = 0.5 + vectors[3:] ** 2
        return x.astype(dtype), mask, vectors, *[normal(rng, shape, dtype)] * residual

    return Case(
        functools.partial(batch_norm, relu=relu),
        make,
        functools.partial(reference, relu=relu),
        (0, 2, 3)[: 2 + residual],
        MOMENTS * train + KERNELS,
        shardable=len(shape) - 1,
        unpack={2: list},
    )


def for_a_layout(rng, i, j):
    x, mask, vectors, residual = make_case((i, j, 5), train=False).make(rng, np.float32)
    return x, mask, list(vectors), residual


PTX = [("NormaliseRowsI", 16, [WIDE_LOAD]), (r"NormaliseRowsI\w*PassE[13]E", 8, [WIDE_STORE])]


class TestContract(Contract):
    cases = {
        "block": make_case((22, 19)),
        "evaluation": make_case((14, 8), residual=False, train=False),
    }
    edges = {
        "bare": make_case((37, 16), residual=False, relu=False),
        "residual": make_case((3, 4, 5, 96), relu=False),
        "one-channel": make_case((1500, 1)),
        "many-chunks": make_case((9001, 24), residual=False),
        "wide": make_case((11, 2091)),
        "one-row": make_case((1, 6), train=False, real=1),
        "no-real-rows": make_case((9, 6), real=0),
        "no-rows": make_case((0, 6)),
    }
    # In evaluation, since a layout may have no collective. The batch's statistics are tested below.
    layouts = {"rows": Layout(make_case(()).op, for_a_layout, "ij,ij,,ij->ij", shared_gradients=4)}
    larges = {"scan": make_case((400_000, 64), relu=False)}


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
@pytest.mark.parametrize("name", TestContract.cases)
def test_forward_mode_on_the_kernel(name, x64, rng):
    case = TestContract.cases[name]
    (dy, x, mask, *rest), (_, *gradients) = case.sample(rng, np.float64)
    tangents = [normal(rng, array.shape, np.float64) for array in gradients]

    def op(x, *rest):
        return case.op(x, mask, *rest, implementation="ffi")

    _, change = jax.jit(lambda *both: jax.jvp(op, *both))([x, *rest], tangents)
    np.testing.assert_allclose(np.vdot(change, dy), sum(map(np.vdot, gradients, tangents)), 1e-9)
    (again,) = jax.linear_transpose(jax.vjp(op, x, *rest)[1], dy)(tuple(tangents))
    assert_close(again, change)


@pytest.mark.transformation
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
def test_the_twin_exports_without_a_waiver_for_any_number_of_rows(rng):
    case = make_case((7, 3), residual=False)
    (_, *args), (expected, *_) = case.sample(rng)
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = (rows, 3), (rows,), (2, 3)
    types = map(jax.ShapeDtypeStruct, shapes, (arg.dtype for arg in args))
    assert_close(jax.export.export(jax.jit(case.function("xla")))(*types).call(*args), expected)
