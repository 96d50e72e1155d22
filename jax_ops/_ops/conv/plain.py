"""A convolution with what follows it, in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import wide_dtype
from jax_ops._core.xla_tricks import keep_whole
from jax_ops._ops.conv.dtypes import in_dtype_of_images
from jax_ops._ops.conv.window import Window


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    window: Window
    groups: int
    precision: jax.lax.PrecisionLike
    # For the convolution's transpose, the height and width of its result.
    transposed_to: tuple[int, ...] | None = None
    relu: bool = False


class Epilogue(NamedTuple):
    """The result is `sums * scale + residual + offset`, before any ReLU. The vectors are `(C,)`."""

    scale: jax.Array | None = None
    offset: jax.Array | None = None
    residual: jax.Array | None = None


def keeping_maps_whole(
    function: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """XLA miscompiles some convolutions that are sharded along anything but the batch."""
    x, kernel = keep_whole(x, (1, 2, 3), beside=kernel), keep_whole(kernel, range(4), beside=x)
    return keep_whole(function(x, kernel), (1, 2, 3))


def by_taps(x: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    """The convolution as one product for each tap."""
    window, wide = options.window, wide_dtype(x.dtype)
    margins = [(0, 0, 0), *((*sides, 0) for sides in window.padding), (0, 0, 0)]
    padded = jax.lax.pad(x, np.zeros((), x.dtype), margins)
    (height, width), (down, across) = window.output_size(x.shape[1:3]), window.strides

    def in_groups(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], options.groups, array.shape[-1] // options.groups)

    def product(tap: tuple[int, ...]) -> jax.Array:
        top, left = np.multiply(tap, window.dilation).tolist()
        pixels = padded[:, top::down, left::across][:, :height, :width]
        operands = in_groups(pixels), in_groups(kernel[tap])
        return jnp.einsum(
            "nhwgi,igo->nhwgo", *operands, precision=options.precision, preferred_element_type=wide
        )

    total = functools.reduce(jnp.add, map(product, np.ndindex(*window.taps)))
    return jax.lax.collapse(total, 3).astype(x.dtype)


def slide(x: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    window = options.window
    if window.taps == (1, 1):
        # Under vmap, XLA miscompiles this convolution if the members' kernels are sharded.
        return by_taps(x, kernel, options)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=options.groups,
        precision=options.precision,
    )


def result_shape(images: Any, kernel: Any, options: Options) -> tuple[int, ...]:
    if options.transposed_to is None:
        return images.shape[0], *options.window.output_size(images.shape[1:3]), kernel.shape[-1]
    return images.shape[0], *options.transposed_to, kernel.shape[-2] * options.groups


def _slide_back(y: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    x = jnp.zeros_like(y, shape=result_shape(y, kernel, options))
    return jax.linear_transpose(lambda x: slide(x, kernel, options), x)(y)[0]


def convolve(
    images: jax.Array, kernel: jax.Array, epilogue: Epilogue, options: Options
) -> jax.Array:
    form = slide if options.transposed_to is None else _slide_back
    y = in_dtype_of_images(functools.partial(form, options=options), images, kernel)
    y = y.astype(wide_dtype(images.dtype))
    if epilogue.scale is not None:
        y *= epilogue.scale[None, None, None]
    if epilogue.residual is not None:
        y += epilogue.residual.astype(y.dtype)
    if epilogue.offset is not None:
        y += epilogue.offset[None, None, None]
    return (jax.nn.relu(y) if options.relu else y).astype(images.dtype)
