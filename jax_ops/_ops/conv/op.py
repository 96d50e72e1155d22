"""Convolution of images."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._core.checks import ArrayOrList, Checks, Implementation, is_sequence
from jax_ops._ops.conv.kernels import Epilogue, Options, convolve
from jax_ops._ops.conv.window import Pair, Window

_LARGEST = 2**31 - 2  # The kernels take no larger step or padding.


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayOrList | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`lax.conv_general_dilated` for NHWC images and an HWIO kernel, plus a bias.

    A CPU has kernels for the result and both gradients. On a GPU, and in float64, it is XLA's.

    Args:
        x: `(N, H, W, C)`.
        kernel: `(height, width, C / groups, features)`. It is rounded to the dtype of `x`, and its
            gradient is not.
        bias: `(features,)`.
        strides: One int, or one for the height and one for the width.
        padding: "SAME", "SAME_LOWER", "VALID", an int for every side, or for the height and the
            width each an int or a pair `(before, after)`. A negative one crops.
        dilation: The distance between the kernel's taps, as `strides`.
        groups: Each takes its own share of the channels and of the features.
        precision: As for `lax.dot`. By default the CPU takes Winograd's algorithm for 3x3 kernels,
            and "highest" sums directly.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(N, H', W', features)`, in the dtype of `x`.

    Examples:
        >>> y = jax_ops.conv(jnp.ones((1, 2, 3, 1)), jnp.ones((3, 3, 1, 1)), bias=[0.5])
        >>> y[0, :, :, 0].tolist()
        [[4.5, 6.5, 4.5], [4.5, 6.5, 4.5]]
    """
    check = Checks("conv")
    images, weights = check.floats("x", x), check.floats("kernel", kernel)
    check.shape("x", images, "N", "H", "W", "C")
    check.shape("kernel", weights, "height", "width", "C / groups", "features")
    check.static("x, apart from its batch,", images.shape[1:])
    groups, features = check.integer("groups", groups, 1), weights.shape[3]
    if images.shape[3] % groups or features % groups:
        expected = f"divide the {images.shape[3]} channels and the {features} features"
        check.refuse("groups", expected, groups)
    why = f"for x {images.shape} and groups={groups}"
    check.shape(
        "kernel", weights, "height", "width", images.shape[3] // groups, "features", why=why
    )
    if 0 in weights.shape[:2]:
        check.refuse("kernel", "have a height and a width", f"shape {weights.shape}")
    offset: Any = None if bias is None else check.reals("bias", bias)
    if offset is not None:
        check.shape("bias", offset, features, why=f"for the kernel {weights.shape}")
    window = Window(
        weights.shape[:2],
        check.integers("strides", strides, 2, 1, _LARGEST),
        check.integers("dilation", dilation, 2, 1, _LARGEST),
        padding=(),
    )
    window = window._replace(padding=_parse_padding(check, padding, images.shape[1:3], window))
    options = Options(
        check.implementation(implementation), window, groups, check.precision(precision)
    )
    return convolve(images, weights, Epilogue(offset=offset), options=options)


def _parse_padding(
    check: Checks, padding: Any, size: Sequence[int], window: Window
) -> tuple[Pair, ...]:
    if isinstance(padding, str):
        name = check.choice("padding", padding.upper(), ("SAME", "SAME_LOWER", "VALID"))
        return tuple(jax.lax.padtype_to_pads(size, window.spans, window.strides, name))
    sides = padding if is_sequence(padding) else [padding] * 2
    if len(sides) != 2:
        check.refuse("padding", "have an entry for the height and one for the width", repr(padding))
    pairs: Any = tuple(check.integers("padding", side, 2, -_LARGEST, _LARGEST) for side in sides)
    if any(extent + sum(pair) < 0 for extent, pair in zip(size, pairs, strict=True)):
        check.refuse("padding", f"not crop more than the size {tuple(size)}", repr(padding))
    return pairs
