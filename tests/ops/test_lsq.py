"""LSQ: its recorded vectors, its rounding and its codes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import lsq, lsq_init, lsq_quantize
from tests.support.arrays import assert_close, assert_equal, f64, normal, value_and_vjp
from tests.support.data import load, recorded
from tests.support.kernels import compile_as_users_do
from tests.support.ops.lsq import CONVENTIONS, make_blocks, make_case, reference


@pytest.mark.numerics
@pytest.mark.parametrize("length", [2, 3, 5, 8, 15, 31])
def test_each_of_many_tiny_rows_gets_its_own_step(length, dtype, rng):
    """The CPU takes such rows a vector of steps at a time, in strips of 2048."""
    case = make_case((2061, length), 0)
    members = [case.make(rng, dtype) for _ in range(2)]
    op = jax.vmap(functools.partial(case.op, implementation="ffi"))
    found = op(*map(np.stack, zip(*members, strict=True)))
    assert_close(found, np.stack([case.reference(*member)[0] for member in members]))


@pytest.mark.numerics
@pytest.mark.parametrize(**recorded("lsq"))
def test_recorded_vectors(path, implementation):
    data = load(path)
    convention = path.stem.split("_")[0]
    axis = None if data["axis"] == -99 else int(data["axis"])
    options = {"qmin": int(data["qmin"]), "qmax": int(data["qmax"]), "axis": axis}
    options["convention"] = convention
    args = data["x"], data["scale"], data["zero_point"]
    op = functools.partial(
        lsq, **options, grad_scale=data["grad_scale"], implementation=implementation
    )
    y, dx, ds, dz = value_and_vjp(op, data["grad_out"], *args)
    assert_equal(y, data["out"])
    if convention == "torch" and not data["grads_follow_forward"]:
        return
    assert_equal(dx, data["grad_x"])
    # The sums cancel, so the bound follows the size of their terms.
    _, vjp = reference(*args, data["grad_scale"], **options)
    dy = f64(data["grad_out"])
    terms = [
        vjp(np.where(np.arange(dy.size).reshape(dy.shape) == i, dy, 0)) for i in range(dy.size)
    ]
    for found, key, index in ((ds, "grad_scale_param", 1), (dz, "grad_zero_point", 2)):
        if key in data:
            bound = 1e-5 * sum(np.abs(term[index]) for term in terms)
            assert (np.abs(f64(found) - data[key]) <= bound).all()


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("convention", "codes"),
    [("lsq", [-2, -2, 0, 0, 2, 2, 0]), ("megengine", [-3, -2, -1, 1, 2, 3, 0])],
)
def test_ties(convention, codes, implementation):
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997])
    options = {"qmin": -8, "qmax": 7, "convention": convention}
    assert_equal(lsq(x, 1.0, **options, implementation=implementation), codes)
    assert_equal(lsq_quantize(x, 1.0, **options), codes)


@pytest.mark.numerics
def test_division_stays_true_for_a_constant_step_under_vmap(implementation):
    scale = np.float32(0.3)
    ties = (np.arange(-120, 120, dtype=np.float32) + np.float32(0.5)) * scale
    x = np.stack([ties, np.nextafter(ties, np.float32(99)), np.nextafter(ties, np.float32(-99))])
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    op = lambda x: lsq(x, scale, qmin=-128, qmax=127, implementation=implementation)  # noqa: E731
    assert_equal(jax.jit(jax.vmap(jax.vmap(op)))(x), np.rint(x / scale) * scale)


@pytest.mark.numerics
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", [1024, pytest.param(2**18, marks=pytest.mark.large)])
def test_the_quotient_has_the_bits_of_a_division_at_every_magnitude(axis, count, rng):
    """A range of 2^30 rounds nothing off a quotient above 2^23, so the codes show all its bits."""
    scale = np.float32(rng.uniform(1, 2, 64) * 2.0 ** np.linspace(-95, 95, 64).round())
    scale[::5] = np.nextafter(2 ** np.ceil(np.log2(scale[::5])), 0)  # Hardest for a reciprocal.
    ratios = rng.uniform(-(2**29), 2**29, (64, count))
    ratios[:, ::2] = rng.integers(-200, 200, (64, count // 2)) + 0.5
    ratios[:, :2] = 0
    x, steps = np.float32(ratios * scale[:, None]), scale[:, None]
    y = lsq(x.T if axis else x, scale, qmin=-(2**30), qmax=2**30, axis=axis)
    assert (np.rint(x / steps) != np.rint(x * (1 / steps))).mean() > 0.05
    assert_equal(y.T if axis else y, np.rint(x / steps) * steps)


@pytest.mark.numerics
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_values_that_are_not_finite(convention, implementation):
    op = functools.partial(
        lsq, qmin=-4, qmax=3, convention=convention, implementation=implementation
    )
    run = lambda x: value_and_vjp(op, np.ones_like(x), x, np.float32(0.5), np.float32(0))  # noqa: E731
    found = run(np.float32([np.inf, -np.inf, 1e30, -1e30]))
    for array, expected in zip(found, ([1.5, -2, 1.5, -2], [0] * 4, -2, -2), strict=True):
        assert_equal(array, expected)
    found = run(np.float32([np.nan, 1]))
    for array, expected in zip(found, ([np.nan, 1], [0, 1], np.nan, -0.5), strict=True):
        assert_equal(array, expected)


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("scale", "expected"), [(0, ([0, 0], [0, 0], -1)), (-0.5, ([1, -1.5], [1, 0], 3))]
)
def test_zero_and_negative_steps(scale, expected, implementation):
    op = functools.partial(lsq, qmin=-4, qmax=3, implementation=implementation)
    found = value_and_vjp(op, np.ones(2, np.float32), np.float32([1, -9]), np.float32(scale))
    for array, wanted in zip(found, expected, strict=True):
        assert_equal(array, wanted)


@pytest.mark.numerics
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_step_gradient_over_millions_of_bfloat16_values(axis, implementation, rng):
    """All terms have one sign, so that a sum in too few bits would stall."""
    x = rng.uniform(3, 4, (2**21 + 1, 2)[:: 1 if axis else -1]).astype(jnp.bfloat16)
    dy, scale = x / 4, np.full(() if axis is None else 2, 0.3, np.float32)
    options = {"qmin": -4, "qmax": 3, "axis": axis, "convention": "lsq"}
    op = functools.partial(lsq, x, **options, implementation=implementation)
    _, vjp = reference(x, scale, np.float32(0), **options)
    assert_close(value_and_vjp(op, dy.astype(x.dtype), scale)[1], vjp(f64(dy))[1])


@pytest.mark.huge
@pytest.mark.parametrize("axis", [None, 1])
def test_more_than_2_to_the_31_elements(axis, rng):
    rows, row = 2**21 + 3, normal(rng, 1025, jnp.bfloat16)
    last, scale = row[::-1] * 2, np.full(() if axis is None else 1025, 0.3, np.float32)
    options = {"qmin": -4, "qmax": 3, "axis": axis, "convention": "lsq"}
    x = jax.jit(lambda: jnp.where(jnp.arange(rows)[:, None] < rows - 1, row[None], last[None]))()
    run = jax.jit(lambda x, s: value_and_vjp(functools.partial(lsq, **options), x, x, s))
    y, dx, dscale = map(np.asarray, run(x, scale))
    total = 0
    for index, values, count in ((0, row, 1), (-2, row, rows - 2), (-1, last, 1)):
        expected, vjp = reference(values[None], scale, np.float32(0), **options)
        assert_close(y[index], expected[0])
        assert_equal(dx[index], vjp(f64(values[None]))[0][0])
        total += count * vjp(f64(values[None]))[1]
    assert_close(dscale, total)


@pytest.mark.numerics
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_half_precision_value_rounds_once(dtype):
    x = np.arange(65536, dtype=np.uint16).view(dtype)
    for scale in np.float32([3e-8, 1.3e-3, 77]):
        with np.errstate(all="ignore"):
            code = np.rint(np.clip(x.astype(np.float32) / scale, -1000, 1000))
            assert_equal(lsq(x, scale, qmin=-1000, qmax=1000), (code * scale).astype(dtype))


def test_gradients_have_their_arguments_dtypes_and_grad_scale_has_none(implementation):
    x, scale = jnp.linspace(-3, 3, 9, dtype=jnp.bfloat16), jnp.float16(0.5)

    def loss(x, scale, grad_scale):
        options = {"grad_scale": grad_scale, "implementation": implementation}
        return lsq(x, scale, 1, qmin=-4, qmax=3, **options).sum()

    gradients = jax.grad(loss, (0, 1, 2))(x, scale, 2.0)
    assert [g.dtype for g in gradients] == [jnp.bfloat16, jnp.float16, jnp.float32]
    assert gradients[1] != 0 and gradients[2] == 0


def test_lists_and_a_negative_axis():
    y = lsq(np.float32([[0.9, 0.9]]), [0.5, 0.25], [0, 1], qmin=0, qmax=3, axis=-1)
    assert_equal(y, [[1, 0.5]])


@pytest.mark.parametrize(
    ("qmin", "qmax", "dtype"),
    [
        (0, 255, "uint8"),
        (3, 256, "uint16"),
        (0, 2**32 - 1, "uint32"),
        (-128, 127, "int8"),
        (-9, -2, "int8"),
        (-1, 128, "int16"),
        (-(2**31), 2**31 - 1, "int32"),
        (-(2**30) + 1, 2**30 - 1, "int32"),
    ],
)
def test_codes_have_the_smallest_dtype_and_stay_in_range(qmin, qmax, dtype):
    codes = lsq_quantize(np.float32([-np.inf, np.inf, np.nan]), 1.0, qmin=qmin, qmax=qmax)
    assert codes.dtype == dtype
    assert codes.tolist() == [qmin, qmax, min(max(0, qmin), qmax)]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_codes_reproduce_the_output(convention, rng):
    x, scale, zero_point = normal(rng, (50, 3)), np.float32([0.1, 0.2, 0.3]), np.float32([3, 8, 9])
    options = {"qmin": 0, "qmax": 15, "axis": 1, "convention": convention}
    codes = np.asarray(lsq_quantize(x, scale, zero_point, **options), np.float32)
    assert_equal((codes - zero_point) * scale, lsq(x, scale, zero_point, **options))


@pytest.mark.parametrize("length", [6, 7])
def test_codes_in_blocks(length, implementation, rng):
    x, scale, zero_point = make_blocks((length, 5), 0, 3).make(rng, np.dtype(np.float32))
    options = {"qmin": -4, "qmax": 3, "axis": 0, "block_size": 3, "implementation": implementation}
    owners = np.arange(length) // 3
    expected = np.rint(x / scale[owners] + zero_point[owners]).clip(-4, 3)
    assert_equal(lsq_quantize(x, scale, zero_point, **options), expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("length", [512, 500])
def test_blocks_make_no_copy_of_x(axis, length, rng):
    case = make_blocks((length, length), axis, 64)
    inputs, _ = case.sample(rng)
    lowered = jax.jit(case.with_gradients(case.function("ffi"))).lower(*inputs)
    assert compile_as_users_do(lowered).memory_analysis().temp_size_in_bytes < inputs[0].nbytes / 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(3, np.int32)}, TypeError, "x must have dtype float32.*got int32"),
        ({"x": None}, TypeError, "x must be an array of numbers, got None"),
        ({"scale": [1, 2, 3]}, ValueError, r"scale must be a scalar when axis is None.*\(3,\)"),
        ({"scale": [1, 2], "axis": 1}, ValueError, r"scale must have shape \(3,\).*got \(2,\)"),
        ({"scale": [[1], [1, 2]]}, TypeError, "scale must be an array, got a ragged list"),
        ({"zero_point": 1j}, TypeError, "zero_point must have a floating.*got complex128"),
        ({"axis": 2}, ValueError, r"axis must be an axis of shape \(2, 3\), got 2"),
        ({"block_size": 2}, ValueError, "axis must be given with block_size"),
        ({"block_size": 0, "axis": 1}, ValueError, "block_size must be at least 1, got 0"),
        (
            {"block_size": 2, "axis": 1, "scale": [1, 2]},
            ValueError,
            r"scale must .*\(2, 2\) for blocks",
        ),
        ({"qmin": 7}, ValueError, "qmax must be above qmin = 7, got 7"),
        ({"qmax": 7.0}, TypeError, "qmax must be a static int, got 7.0"),
        ({"qmax": 2**31}, ValueError, "qmax must be from .* to 2147483647, got 2147483648"),
        ({"grad_scale": [1, 2]}, ValueError, r"grad_scale must be a scalar, got shape \(2,\)"),
        ({"convention": "tf"}, ValueError, "convention must be one of 'lsq', .*got 'tf'"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of .*got 'cuda'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 3), np.float32), "scale": 1.0, "qmin": -8, "qmax": 7}
    with pytest.raises(error, match=f"^lsq: {message}"):
        lsq(**(arguments | changes))


def test_the_helpers_name_themselves_in_errors():
    with pytest.raises(ValueError, match=r"^lsq_init: qmax must be at least 1, got 0"):
        lsq_init(np.ones(3), qmin=-1, qmax=0)
    with pytest.raises(TypeError, match=r"^lsq_quantize: x must .*got bool"):
        lsq_quantize(np.ones(3, bool), 1.0, qmin=0, qmax=1)
