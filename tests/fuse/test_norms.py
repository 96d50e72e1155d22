"""Norms as people write them, and look-alikes that must stay as they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support.arrays import assert_close, f64, normal
from tests.support.fusing import assert_same_when_fused, convolve, counts_of, reasons_of

SHAPE = 2, 4, 6, 12
EPSILON = 1e-3


@pytest.fixture
def arrays(rng):
    return normal(rng, SHAPE) + 0.5, normal(rng, 12), normal(rng, 12)


def by_variance(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + EPSILON)


def by_squares(x, axes):
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum((x * x).mean(axes, keepdims=True) - mean**2, 0)
    return (x - mean) * jax.lax.rsqrt(variance + EPSILON)


def by_sums(x, axes):
    count = np.prod([x.shape[axis] for axis in axes])
    centred = x - x.sum(axes, keepdims=True) * (1 / count)
    return centred * (EPSILON + (centred**2).sum(axes, keepdims=True) / count) ** -0.5


def by_a_line(x, axes):
    factor = 1 / jnp.sqrt(jnp.var(x, axes, keepdims=True) + EPSILON)
    return x * factor + -x.mean(axes, keepdims=True) * factor


def in_stages(x, axes):
    def mean(values):
        return values.mean(axes[0], keepdims=True).mean(axes[1:], keepdims=True)

    return (x - mean(x)) / jnp.sqrt(mean(jnp.square(x - mean(x))) + EPSILON)


SPELLINGS = by_variance, by_squares, by_sums, by_a_line, in_stages


def group_norm(x, scale, bias, normalise=by_variance, groups=3):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    return normalise(grouped, (1, 3)).reshape(x.shape) * scale + bias


def batch_norm(x, scale, bias, normalise=by_variance):
    return normalise(x, (0, 1, 2)) * scale + bias


def activated(*arrays, **options):
    return jax.nn.silu(group_norm(*arrays, **options))


@pytest.mark.parametrize("normalise", SPELLINGS)
@pytest.mark.parametrize(
    ("kind", "layer"), [("group_norm_silu", activated), ("batch_norm", batch_norm)]
)
def test_each_spelling_is_found(kind, layer, normalise, arrays):
    function = functools.partial(layer, normalise=normalise)
    assert counts_of(function, *arrays) == {kind: 1}
    assert_same_when_fused(function, *arrays)


def channels_first(x, scale, bias):
    x = x.transpose(0, 3, 1, 2)
    y = by_variance(x.reshape(2, 3, -1), (2,)).reshape(x.shape)
    z = y * scale[:, None, None] + bias[:, None, None]
    return z * jax.nn.sigmoid(z)


def modulated(x, scale, bias):
    rows = jnp.sin(x[:, :1, :1])
    return jax.nn.silu(group_norm(x, scale, bias) * (1 + rows) - rows)


def with_statistics(x, scale, bias):
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    y = jax.nn.relu(jnp.cos(x) + (x - mean) / jnp.sqrt(variance + EPSILON) * scale + bias)
    return y, 0.9 * bias + 0.1 * mean, variance * 48 / 47


def with_statistics_in_the_residual(x, scale, bias):
    mean = x.mean((0, 1, 2))
    return (x - mean) * jax.lax.rsqrt(x.var((0, 1, 2)) + EPSILON) + jnp.cos(x * jnp.sin(mean))


def interleaved(x, scale, bias):
    """It is an instance norm of three channels, and no norm of three adjacent groups."""
    return jax.nn.silu(by_variance(x.reshape(2, -1, 4, 3), (1, 2)).reshape(x.shape))


def gated(activation):
    return lambda x, *rest: activation(group_norm(x, *rest))


FORMS = {
    "interleaved-groups": ("group_norm_silu", interleaved),
    "channels-first": ("group_norm_silu", channels_first),
    "one-group": ("group_norm_silu", functools.partial(activated, groups=1)),
    "instance-norm": ("group_norm_silu", functools.partial(activated, groups=12)),
    "no-parameters": ("group_norm_silu", lambda x, *_: activated(x, 1, 0)),
    "one-sample": ("group_norm_silu", lambda x, *rest: activated(x[:1], *rest)),
    "a-sequence": ("group_norm_silu", lambda x, *rest: activated(x[:, 0], *rest)),
    "modulated": ("group_norm_silu", modulated),
    "shifted": ("group_norm_silu", lambda x, a, b: activated(x + b + jnp.sin(x[:, :1, :1]), a, b)),
    "under-vmap": (
        "group_norm_silu",
        jax.vmap(lambda x, *rest: activated(x[None], *rest)[0], (0, None, None)),
    ),
    "statistics": ("batch_norm", with_statistics),
    "statistics-in-the-residual": ("batch_norm", with_statistics_in_the_residual),
    "rows": ("batch_norm", lambda x, a, b: by_squares(x.reshape(-1, 12), (0,)) * a + b),
    "batch-norm-channels-first": ("batch_norm", lambda x, *_: by_variance(x, (0, 2, 3))),
    "batch-norm-1d-channels-first": ("batch_norm", lambda x, *_: by_variance(x[:, 0], (0, 2))),
    "batch-norm-3d-channels-first": (
        "batch_norm",
        lambda x, *_: by_variance(x[None], (0, 2, 3, 4)),
    ),
    "silu-as-a-quotient": ("group_norm_silu", gated(lambda z: z / (1 + jnp.exp(-z)))),
    "silu-as-a-product": ("group_norm_silu", gated(lambda z: 1 / (jnp.exp(-z) + 1) * z)),
    "batch-norm-and-silu": ("batch_norm", lambda *arrays: jax.nn.silu(batch_norm(*arrays))),
}


@pytest.mark.parametrize(("kind", "function"), FORMS.values(), ids=FORMS)
def test_each_form_is_found(kind, function, arrays):
    assert counts_of(function, *arrays) == {kind: 1}
    assert_same_when_fused(function, *arrays)


def altered(
    mean=lambda x, axes: x.mean(axes, keepdims=True),
    variance=lambda x, axes: x.var(axes, keepdims=True),
    deviation=lambda variance: jnp.sqrt(variance + EPSILON),
    after=lambda y: y,
):
    return lambda x, axes: after((x - mean(x, axes)) / deviation(variance(x, axes)))


def stopped(statistic):
    return lambda x, axes: jax.lax.stop_gradient(statistic(x, axes, keepdims=True))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))

LOOK_ALIKES = {
    "stopped-mean": altered(mean=stopped(jnp.mean)),
    "stopped-variance": altered(variance=stopped(jnp.var)),
    "reversed-gradient": altered(deviation=lambda v: reversed_gradient(jnp.sqrt(v + EPSILON))),
    "unbiased": altered(variance=lambda x, axes: x.var(axes, ddof=1, keepdims=True)),
    "no-centring": altered(mean=lambda x, axes: 0),
    "about-zero": altered(variance=lambda x, axes: (x * x).mean(axes, keepdims=True)),
    "nearly-the-mean": altered(mean=lambda x, axes: 0.9999 * x.mean(axes, keepdims=True)),
    "fewer-axes": altered(mean=lambda x, axes: x.mean(axes[1:], keepdims=True)),
    "another-array": altered(variance=lambda x, axes: jnp.sin(x).var(axes, keepdims=True)),
    "masked": altered(mean=lambda x, axes: x.mean(axes, where=x < 9, keepdims=True)),
    "epsilon-outside": altered(deviation=lambda v: jnp.sqrt(v) + EPSILON),
    "no-epsilon": altered(deviation=jnp.sqrt),
    "a-floor-that-random-input-never-meets": altered(
        deviation=lambda v: jnp.sqrt(jnp.maximum(v, 1e-6) + EPSILON)
    ),
    "a-cap": altered(deviation=lambda v: jnp.sqrt(jnp.minimum(v, 1e6) + EPSILON)),
    "rounded-statistics": altered(deviation=lambda v: jnp.sqrt(v + EPSILON).astype("bfloat16")),
}


@pytest.mark.parametrize("normalise", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_left_alone(normalise, arrays):
    assert counts_of(functools.partial(activated, normalise=normalise), *arrays) == {}
    assert counts_of(functools.partial(batch_norm, normalise=normalise), *arrays) == {}
    assert reasons_of(functools.partial(activated, normalise=normalise), *arrays)


def with_another_samples_mean(x, scale, bias):
    square = x[:, :2, :, :2]
    mean = square.mean((1, 2)).T[:, None, None]
    return jax.nn.silu((square - mean) / jnp.sqrt(square.var((1, 2), keepdims=True) + EPSILON))


NO_GROUP_NORM_SILU = {
    "another-gate": gated(lambda z: z / (2 + jnp.exp(-z))),
    "an-inverse-gate": gated(lambda z: z * ((1 + jnp.exp(-z)) / 1)),
    "an-inverse-silu": gated(lambda z: (1 + jnp.exp(-z)) / z),
    "transposed-statistics": with_another_samples_mean,
    "clipped": functools.partial(activated, normalise=altered(after=lambda y: y.clip(-99, 99))),
    "rounded-by-a-sum": functools.partial(
        activated, normalise=altered(after=lambda y: y + 2e7 - 2e7)
    ),
    "scale-by-position": lambda x, scale, bias: activated(x, scale[:6, None], bias),
    "quick-gelu": lambda *arrays: (z := group_norm(*arrays)) * jax.nn.sigmoid(1.702 * z),
    "gate-of-another": lambda x, *rest: x * jax.nn.sigmoid(group_norm(x, *rest)),
    "also-used-plain": lambda *arrays: jax.nn.silu(z := group_norm(*arrays)) + z,
    "layer-norm": lambda x, scale, bias: jax.nn.silu(by_variance(x, (3,)) * scale + bias),
    "layer-norm-of-one-sequence": lambda x, *_: by_variance(x[:1, 0], (2,)),
    "traced-epsilon": lambda x, scale, bias: activated(
        x, scale, bias, normalise=altered(deviation=lambda v: jnp.sqrt(v + bias[0] ** 2))
    ),
}


@pytest.mark.parametrize("function", NO_GROUP_NORM_SILU.values(), ids=NO_GROUP_NORM_SILU)
def test_what_is_no_group_norm_with_a_silu_is_left_alone(function, arrays):
    assert counts_of(function, *arrays) == {}


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, {"norm_conv": 1}),
        ({"precision": "highest"}, {"norm_conv": 1}),
        ({"padding": "VALID"}, {"group_norm_silu": 1, "conv": 1}),
        ({"rhs_dilation": (2, 1)}, {"group_norm_silu": 1, "conv": 1}),
        ({"axes": ("HNWC", "HWIO", "NHWC")}, {"group_norm_silu": 1, "conv": 1}),
    ],
)
def test_only_a_plain_3x3_convolution_joins_its_norm(options, counts, arrays, rng):
    def half(x, scale, bias, kernel):
        y = convolve(activated(x, scale, bias), kernel, **options) + bias
        return y + x if y.shape == x.shape else y

    kernel = normal(rng, (3, 3, 12, 12)) / 10
    assert counts_of(half, *arrays, kernel) == counts
    assert_same_when_fused(half, *arrays, kernel)


@pytest.mark.parametrize("layer", [activated, batch_norm])
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")]
)
def test_mixed_precision_keeps_its_dtypes(layer, dtypes, arrays):
    def normalise(x, axes):
        return by_squares(x.astype(np.float32), axes).astype(dtypes[1])

    x, *rest = arrays
    inputs = x.astype(jnp.dtype(dtypes[0])), *(own.astype(jnp.dtype(dtypes[1])) for own in rest)
    function = functools.partial(layer, normalise=normalise)
    assert sum(counts_of(function, *inputs).values()) == 1
    assert_same_when_fused(function, *inputs, tolerance=3e-2)


def test_a_running_variance_keeps_its_digits_beside_a_large_mean(arrays):
    x, scale, bias = arrays[0] + 300, *arrays[1:]
    _, _, variance = jax_ops.fuse(with_statistics)(jnp.asarray(x), scale, bias)
    assert_close(variance, f64(x).var((0, 1, 2), ddof=1))


def test_constants_are_not_multiplied_out_beyond_their_range(arrays):
    def layer(x):
        return by_variance(x, (0, 1, 2)) * 1e30 * 1e30 * 1e-10

    assert not jax.jit(jax_ops.fuse(layer))(0 * arrays[0]).any()
