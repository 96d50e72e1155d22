"""Convolutions and pooling in every layout, and what may join them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support.arrays import assert_equal, normal
from tests.support.fusing import (
    NHWC,
    assert_same_when_fused,
    convolve,
    counts_of,
    reasons_of,
    with_gradients,
)


@pytest.fixture
def arrays(rng):
    return normal(rng, (2, 6, 6, 6)), normal(rng, (3, 3, 6, 6)) / 7, normal(rng, 6)


def transposed(x, kernel, **options):
    return jax.lax.conv_transpose(x, kernel, dimension_numbers=NHWC, **options)


FORMS = {
    "channels-first": lambda x, k: jax.lax.conv(x, k.T, (2, 1), "VALID"),
    "every-axis-moved": functools.partial(convolve, axes=("CWNH", "WHOI", "HCWN")),
    "depthwise": lambda x, k: convolve(x, k[:, :, :1], feature_group_count=6),
    "transposed": functools.partial(transposed, strides=(2, 3), padding="SAME"),
    "transposed-dilated": functools.partial(
        transposed, strides=(2, 2), padding="VALID", rhs_dilation=(1, 2)
    ),
    "transposed-in-groups": lambda x, k: convolve(
        x, k[:, :, :2], padding=[(4, -1), (0, 5)], lhs_dilation=(2, 3), feature_group_count=3
    ),
    "an-ensemble": lambda x, k: jax.vmap(convolve)(x[:, None], jnp.stack([k, -k])),
}


@pytest.mark.parametrize("layer", FORMS.values(), ids=FORMS)
def test_each_form_of_convolution(layer, arrays):
    x, kernel, _ = arrays
    x = np.concatenate([x] * 3) if layer is FORMS["every-axis-moved"] else x
    assert counts_of(layer, x, kernel) == {"conv": 1}
    assert_same_when_fused(layer, x, kernel)


@jax.custom_jvp
def leaky_backwards(x):
    return jnp.maximum(x, 0)


leaky_backwards.defjvps(lambda tangent, _, x: jnp.where(x > 0, tangent, 0.1 * tangent))

# What follows the convolution, and what the report says has joined it.
TAILS = {
    "bias": (lambda y, x, v: y + v, ", bias"),
    "norm-at-rest": (
        lambda y, x, v: jax.nn.relu((y - v) / (2 + v * v) * v + 1 + x),
        ", scale, bias, sum, ReLU",
    ),
    "through-moves": (
        lambda y, x, v: jax.nn.relu(y.transpose(0, 3, 1, 2).reshape(2, 6, 36) + v[:, None]),
        ", bias, ReLU",
    ),
    "a-transposed-sum": (lambda y, x, v: x.swapaxes(1, 2) + y, ", sum"),
    "scaled-after-the-sum": (lambda y, x, v: (y + x) * v, ", sum"),
    "two-sums": (lambda y, x, v: y + x + jnp.sin(x), ", sum"),
    "a-bias-along-the-width": (lambda y, x, v: y + v[:, None], ""),
    "subtracted-from": (lambda y, x, v: v - y, ""),
    "a-divisor": (lambda y, x, v: v / (y + 99), ", bias"),
    "added-to-itself": (lambda y, x, v: y + y, ""),
    "also-a-result": (lambda y, x, v: (jax.nn.relu(y), y), ""),
    "a-relu-with-another-gradient": (lambda y, x, v: leaky_backwards(y), ""),
    "relu6": (lambda y, x, v: jax.nn.relu6(9 * y), ", scale"),
    "a-rounded-bias": (lambda y, x, v: y + v.astype("float8_e4m3fn").astype(y.dtype), ", bias"),
    "rounded-by-a-sum": (lambda y, x, v: jax.lax.optimization_barrier(y + 64) - 64, ", bias"),
}


@pytest.mark.parametrize(("tail", "joined"), TAILS.values(), ids=TAILS)
def test_what_joins_a_convolution(tail, joined, arrays):
    def layer(x, kernel, vector):
        return tail(convolve(x, kernel), x, vector)

    (match,) = jax_ops.fusion_report(layer, *arrays).matches
    assert match.detail == f"(2, 6, 6, 6) by (3, 3, 6, 6){joined}"
    assert_same_when_fused(layer, *arrays)


@pytest.mark.parametrize("relu", [jax.nn.relu, lambda y: jnp.maximum(y, 0)])
def test_the_gradient_at_a_relus_corner_stays(relu, arrays):
    """Flax's is zero there, and a maximum's is a half."""
    x, kernel, _ = arrays
    assert_same_when_fused(lambda x, kernel: relu(convolve(x, kernel)), x, 0 * kernel)


LEFT_ALONE = {
    "1 spatial axes": lambda x, k: convolve(x[0], k[0], (1,), axes=("NWC", "WIO", "NWC")),
    "works in int32": lambda x, k: convolve(jnp.int32(x), jnp.int32(k)),
    "works in complex64": lambda x, k: convolve(x * 1j, k * 1j),
    "gives float32 from bfloat16": lambda x, k: convolve(
        jnp.bfloat16(x), jnp.bfloat16(k), preferred_element_type=np.float32
    ),
    "groups along the batch": functools.partial(convolve, batch_group_count=2),
    "strided and transposed": functools.partial(
        convolve, strides=(2, 2), padding=[(1, 1)] * 2, lhs_dilation=(3, 3)
    ),
    "empty": lambda x, k: convolve(x[:0], k),
    "a derivative of its own": jax.custom_gradient(
        lambda x, k: (convolve(x, k), lambda dy: (dy, k))
    ),
    "lies in a function": jax.custom_gradient(
        lambda x, k: (pool(x, (1, 2, 2, 1), (1, 1, 1, 1)), lambda dy: (dy, k))
    ),
    "slides along 3": lambda x, k: pool(x, (1, 2, 2, 2), (1, 1, 1, 1)),
    "dilated": lambda x, k: pool(x, (1, 2, 2, 1), (1, 1, 1, 1), "VALID", None, (1, 2, 2, 1)),
}


def pool(x, window, strides, padding="SAME", *dilations):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, padding, *dilations)


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_what_has_no_kernel_is_left_alone_and_named(reason, arrays):
    assert counts_of(LEFT_ALONE[reason], *arrays[:2]) == {}
    assert reason in reasons_of(LEFT_ALONE[reason], *arrays[:2])


@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [
        ((2, 7, 8, 11), (1, 3, 3, 1), (1, 2, 2, 1)),
        ((2, 3, 7, 8), (1, 1, 2, 3), (1, 1, 1, 2)),
        ((2, 7, 8, 3), (1, 2, 1, 1), (1, 2, 1, 1)),
        ((2, 3, 7, 8), (1, 1, 1, 3), (1, 1, 1, 2)),
        ((3, 7, 8), (1, 2, 2), (1, 2, 2)),
        ((2, 2, 7, 8, 3), (1, 1, 3, 3, 1), (1, 1, 1, 1, 1)),
    ],
)
def test_pooling_breaks_ties_and_passes_nan_as_xla_does(shape, window, strides, rng):
    x = rng.choice(np.float32([-np.inf, -np.inf, 0, 0, 1, 1, 2, np.inf, np.nan]), shape)
    layer = functools.partial(pool, window=window, strides=strides)
    assert counts_of(layer, x) == {"max_pool": 1}
    (y, (dx,)), (expected, (gradient,)) = (
        jax.jit(with_gradients(f))(x) for f in (jax_ops.fuse(layer), layer)
    )
    assert_equal(y, expected)
    np.testing.assert_allclose(dx, gradient, atol=1e-6)
