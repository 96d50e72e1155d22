"""What is particular to `conv`: its arguments, and where Winograd's algorithm shows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import conv
from tests.support.arrays import assert_close, assert_equal, f64, normal
from tests.support.fusing import convolve

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.transformation
@pytest.mark.parametrize(
    ("padding", "in_lax"),
    [
        *((name, name) for name in ("SAME", "SAME_LOWER", "VALID", "same")),
        (2, [(2, 2)] * 2),
        ((0, 3), [(0, 0), (3, 3)]),
        ([[1, 0], (-1, 2)], [(1, 0), (-1, 2)]),
    ],
)
def test_each_form_of_padding_is_laxs(padding, in_lax, rng):
    x, kernel = normal(rng, (2, 9, 8, 3)), normal(rng, (2, 4, 3, 5))
    expected = convolve(x, kernel, (2, 1), in_lax, rhs_dilation=(3, 1), precision="highest")
    assert_close(
        conv(x, kernel, strides=(2, 1), padding=padding, dilation=[3, 1], precision="highest"),
        expected,
    )


@pytest.mark.transformation
def test_a_float32_kernel_is_rounded_beside_half_precision_and_its_gradient_is_not(
    implementation, rng
):
    x, kernel = jnp.bfloat16(normal(rng, (1, 4, 4, 3))), normal(rng, (1, 1, 3, 2))
    layer = functools.partial(
        conv, x, bias=[1, 2], precision="highest", implementation=implementation
    )
    y, vjp = jax.vjp(layer, kernel)
    assert y.dtype == x.dtype
    assert_equal(y, layer(jnp.bfloat16(kernel)))
    assert_close(vjp(y)[0][0, 0], np.einsum("nhwi,nhwo->io", f64(x), f64(y)))


@pytest.mark.numerics
def test_at_the_highest_precision_a_nan_reaches_only_its_windows(rng):
    x = normal(rng, (1, 8, 8, 16))
    x[0, 2, 5, 0] = np.nan
    y = conv(x, normal(rng, (3, 3, 16, 4)), precision="highest")
    assert np.argwhere(np.isnan(y[0, ..., 0])).tolist() == [
        [i, j] for i in (1, 2, 3) for j in (4, 5, 6)
    ]


@pytest.mark.transformation
def test_a_stride_or_a_padding_far_beyond_the_image(rng):
    x, kernel, far = normal(rng, (1, 3, 3, 2)), normal(rng, (1, 1, 2, 2)), 2**30
    y, vjp = jax.vjp(
        lambda x: conv(x, kernel, strides=far, padding=[(far, 0)] * 2, precision="highest"), x
    )
    assert_close(y[0], np.pad(x[0, :1, :1] @ kernel[0, 0], [(1, 0), (1, 0), (0, 0)]))
    assert np.count_nonzero(vjp(jnp.ones_like(y))[0]) == 2


def test_bad_arguments_are_named():
    x, kernel = np.ones((1, 4, 4, 6), np.float32), np.ones((3, 3, 6, 4), np.float32)
    for call, message in [
        (lambda: conv(x[0], kernel), r"x must have shape \(N, H, W, C\)"),
        (lambda: conv(np.int32(x), kernel), "x must have dtype float32"),
        (lambda: conv(x, kernel[0]), r"kernel must have shape \(height, width, C / groups"),
        (lambda: conv(x, kernel.T), r"kernel must have shape \(height, width, 6, features\) for x"),
        (lambda: conv(x, kernel[:0]), "kernel must have a height and a width"),
        (lambda: conv(x, kernel, np.ones(6)), r"bias must have shape \(4,\)"),
        (lambda: conv(x, kernel, groups=3), "groups must divide the 6 channels and the 4 features"),
        (lambda: conv(x, kernel, strides=0), "strides must be from 1"),
        (lambda: conv(x, kernel, dilation=(1, 1, 1)), "dilation must be an int or 2 ints"),
        (lambda: conv(x, kernel, padding="CIRCULAR"), "padding must be one of 'SAME'"),
        (
            lambda: conv(x, kernel, padding=[1, 1, 1, 1]),
            "padding must have an entry for the height",
        ),
        (lambda: conv(x, kernel, padding=-3), r"padding must not crop more than the size \(4, 4\)"),
        (lambda: conv(x, kernel, precision="exact"), "precision must be None or"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
