"""The residual block's stride-1 "SAME" convolution, in those forms of XLA's that can be trusted.

On the CPU, some of XLA's products and convolutions cut their sums by the number of threads. The
forms here do not, in the versions of JAX that are tested.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import wide_dtype
from jax_ops._core.xla_tricks import keep_whole, not_folded
from jax_ops._ops.conv.dtypes import gradient_dtype, in_dtype_of_images
from jax_ops._ops.conv.plain import keeping_maps_whole

Precision = jax.lax.PrecisionLike


def twin(x: jax.Array, kernel: jax.Array, precision: Precision) -> jax.Array:
    """NHWC images by an HWIO kernel, with JAX's own gradients."""
    convolve = functools.partial(direct, precision=precision)
    return keeping_maps_whole(functools.partial(in_dtype_of_images, convolve), x, kernel)


def forward(x: jax.Array, kernel: jax.Array, precision: Precision) -> jax.Array:
    return _run(x, kernel, _Options("xla", precision, transposed=False))


def input_gradient(dy: jax.Array, kernel: jax.Array, precision: Precision) -> jax.Array:
    return _run(dy, kernel, _Options("xla", precision, transposed=True))


def kernel_gradient(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, precision: Precision
) -> jax.Array:
    x, dy = (keep_whole(images, (1, 2, 3), beside=(x, kernel, dy)) for images in (x, dy))
    options = _GradientOptions("xla", precision)
    return jax.lax.platform_dependent(
        # On the CPU, XLA's matrix products are three times as fast as its convolution.
        cpu=lambda: _gradient_by_taps(x, kernel, dy, precision),
        default=lambda: keep_whole(_gradient(x, kernel, dy, options=options)[0], range(4)),
    )


def _backward(precision: Precision, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return input_gradient(dy, kernel, precision), kernel_gradient(x, kernel, dy, precision)


# As `twin`, with the gradients above.
ordered = ffi.differentiable(
    lambda x, kernel, precision: (forward(x, kernel, precision), (x, kernel)), _backward
)


def _margins(kernel: jax.Array) -> list[tuple[int, int]]:
    return [((extent - 1) // 2, extent // 2) for extent in kernel.shape[:2]]


def direct(x: jax.Array, kernel: jax.Array, precision: Precision) -> jax.Array:
    if kernel.shape[:2] == (1, 1):
        # Under vmap, XLA miscompiles this convolution if the members' kernels are sharded.
        return jnp.dot(x, kernel[0, 0], precision=precision)
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=axes, precision=precision
    )


def _by_taps(x: jax.Array, kernel: jax.Array, precision: Precision) -> jax.Array:
    wide, (_, height, width, _) = wide_dtype(x.dtype), x.shape
    padded = jnp.pad(x.astype(wide), [(0, 0), *_margins(kernel), (0, 0)])
    products = (
        jnp.dot(
            padded[:, top : top + height, left : left + width],
            kernel[top, left].astype(wide),
            precision=precision,
        )
        for top, left in np.ndindex(kernel.shape[:2])
    )
    return functools.reduce(jnp.add, products).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    precision: Precision
    transposed: bool
    # Whether the members of a vmap have their own kernels. JAX makes that a grouped convolution,
    # whose sums on the CPU vary with the threads.
    ensemble: bool = False

    def under_vmap(self, is_mapped: Sequence[bool]) -> "_Options":
        return dataclasses.replace(self, ensemble=self.ensemble or is_mapped[1])


def _result_shape(images: Any, kernel: Any, options: _Options) -> tuple[int, ...]:
    return *images.shape[:3], kernel.shape[2 if options.transposed else 3]


def _twin(images: jax.Array, kernel: jax.Array, options: _Options) -> tuple[jax.Array]:
    def apply(form: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
        convolve = functools.partial(form, kernel=kernel, precision=options.precision)
        if not options.transposed:
            return convolve(images)
        # Transposing, unlike jax.vjp, runs no forward convolution.
        x = jnp.zeros_like(images, shape=_result_shape(images, kernel, options))
        return jax.linear_transpose(convolve, x)(images)[0]

    def in_best_form(images: jax.Array, kernel: jax.Array) -> jax.Array:
        if not options.ensemble:
            return apply(direct, images, kernel)
        cpu, default = (functools.partial(apply, form) for form in (_by_taps, direct))
        return jax.lax.platform_dependent(images, kernel, cpu=cpu, default=default)

    return (in_dtype_of_images(in_best_form, images, kernel),)


_convolution = ffi.Kernel(
    "image_conv",
    twin=_twin,
    results=lambda images, *rest: [(_result_shape(images, *rest), images.dtype)],
)


def _run(images: jax.Array, kernel: jax.Array, options: _Options) -> jax.Array:
    return keeping_maps_whole(lambda *both: _convolution(*both, options=options)[0], images, kernel)


@dataclasses.dataclass(frozen=True)
class _GradientOptions(ffi.Options):
    precision: Precision
    # Under vmap, JAX makes the gradient a grouped convolution, whose operands XLA would gather.
    mapped: bool = False

    def under_vmap(self, is_mapped: Sequence[bool]) -> "_GradientOptions":
        return dataclasses.replace(self, mapped=True)


def _gradient_by_taps(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, precision: Precision
) -> jax.Array:
    planes, dtype = jnp.moveaxis(x, 3, 0), gradient_dtype(x, kernel)
    padded = jnp.pad(planes, [(0, 0), (0, 0), *_margins(kernel)])

    def product(corner: jax.Array) -> jax.Array:
        zero = jnp.zeros_like(corner[0])
        window = jax.lax.dynamic_slice(padded, (zero, zero, *corner), planes.shape)
        window = not_folded(window).astype(dtype)
        return jnp.tensordot(window, dy.astype(dtype), 3, precision=precision)

    # A loop, so that only one window is in memory at a time.
    corners = np.array([*np.ndindex(kernel.shape[:2])], np.int32)
    return jax.lax.map(product, corners).reshape(kernel.shape).astype(kernel.dtype)


def _gradient_twin(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, options: _GradientOptions
) -> tuple[jax.Array]:
    if options.mapped:
        return (_gradient_by_taps(x, kernel, dy, options.precision),)

    dtype = gradient_dtype(x, kernel)

    def convolve(kernel: jax.Array) -> jax.Array:
        return direct(x.astype(dtype), kernel.astype(dtype), options.precision)

    return jax.linear_transpose(convolve, kernel)(dy.astype(dtype))


_gradient = ffi.Kernel(
    "image_conv_gradient",
    twin=_gradient_twin,
    results=lambda x, kernel, *_: [(kernel.shape, kernel.dtype)],
)
