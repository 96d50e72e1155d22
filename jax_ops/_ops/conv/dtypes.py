"""XLA's convolution of half-precision images by a wider kernel."""

from collections.abc import Callable

import jax
import numpy as np

from jax_ops._core.checks import wide_dtype
from jax_ops._core.xla_tricks import straight_through

Convolve = Callable[[jax.Array, jax.Array], jax.Array]


def gradient_dtype(images: jax.Array, kernel: jax.Array) -> np.dtype:
    """A kernel's gradient is a long sum, which only the kernel's own dtype may round."""
    return images.dtype if kernel.dtype == images.dtype else wide_dtype(images.dtype)


def in_dtype_of_images(convolve: Convolve, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Rounds the kernel to the images' dtype, but not its gradient."""
    y, wide = convolve(images, kernel.astype(images.dtype)), gradient_dtype(images, kernel)
    if wide == images.dtype:
        return y
    # Only its derivative is used, so XLA drops this second convolution.
    widened = convolve(images.astype(wide), kernel.astype(wide))
    return straight_through(y, slope_of=widened.astype(y.dtype))
