"""A convolution with what follows it, its derivative, and the kernels of both."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, allows_fast_products, wide_dtype
from jax_ops._core.xla_tricks import keep_whole
from jax_ops._ops.conv import plain
from jax_ops._ops.conv.dtypes import gradient_dtype
from jax_ops._ops.conv.plain import Epilogue, Options


@ffi.jit_op(keeps_sharding_of="the batch")
def convolve(x: jax.Array, kernel: jax.Array, epilogue: Epilogue, options: Options) -> jax.Array:
    """NHWC images by an HWIO kernel. The arguments are not checked."""
    Checks("conv").static("x, apart from its batch,", x.shape[1:])
    wide = wide_dtype(x.dtype)
    scale, offset = jax.tree.map(lambda vector: vector.astype(wide), epilogue[:2])
    function = plain.convolve if options.implementation == "xla" else _native
    epilogue = Epilogue(scale, offset, epilogue.residual)
    return plain.keeping_maps_whole(lambda x, w: function(x, w, epilogue, options), x, kernel)


def _run(images: jax.Array, kernel: jax.Array, epilogue: Epilogue, options: Options) -> jax.Array:
    vectors = (vector[None] for vector in epilogue[:2] if vector is not None)
    residual = [] if epilogue.residual is None else [epilogue.residual]
    own = _KernelOptions(**vars(options), has=tuple(part is not None for part in epilogue))
    native = _forward if options.transposed_to is None else _transposed
    weights = kernel.astype(wide_dtype(images.dtype))[None]
    return native(images, weights, *vectors, *residual, options=own, split=1)[0]


def _run_and_save(images: Any, kernel: Any, epilogue: Epilogue, options: Options) -> Any:
    y = _run(images, kernel.astype(images.dtype), epilogue, options)
    # Of the other two, the gradient needs to know only whether they are there.
    present = jax.tree.map(lambda _: (), epilogue[1:])
    return y, (images, kernel, epilogue.scale, present, y if options.relu else None)


def _pull_back(options: Options, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    images, kernel, scale, (offset, residual), y = saved
    if options.relu:
        dy = keep_whole(jnp.where(y > 0, dy, 0), (1, 2, 3))
    is_transposed, wide = options.transposed_to is not None, wide_dtype(dy.dtype)
    linear = dataclasses.replace(options, relu=False, transposed_to=None)
    both = (dy, images) if is_transposed else (images, dy)
    own = _KernelOptions(**vars(linear), has=(False,) * 3, sums_in=gradient_dtype(images, kernel))
    dkernel, dscale = _kernel_gradient(*both, options=own, split=1)[0][0], None
    scaled = kernel.astype(images.dtype).astype(wide)
    if scale is not None:
        # Scaling the result is scaling the kernel, so the sums before it are not needed.
        dscale = _sum_by_result_channel(scaled * dkernel, options)
        factors = _along_result_channels(scale, kernel, options)
        scaled, dkernel = scaled * factors, dkernel * factors
    opposite = dataclasses.replace(
        linear, transposed_to=None if is_transposed else images.shape[1:3]
    )
    doffset = None if offset is None else ffi.ordered_sum(dy, range(3))[0, 0, 0]
    return (
        _run(dy, scaled, Epilogue(), opposite),
        dkernel.astype(kernel.dtype),
        Epilogue(dscale, doffset, None if residual is None else dy),
    )


def _along_result_channels(vector: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    """Gives each of the kernel's weights the value of the channel that it adds to."""
    if options.transposed_to is None:
        return vector[None, None, None]
    by_group = vector.reshape(options.groups, -1).T
    return jnp.repeat(by_group, kernel.shape[3] // options.groups, axis=1)[None, None]


def _sum_by_result_channel(weights: jax.Array, options: Options) -> jax.Array:
    """The transpose of `_along_result_channels`."""
    if options.transposed_to is None:
        return ffi.ordered_sum(weights, range(3))[0, 0, 0]
    over_taps = ffi.ordered_sum(weights, range(2)).reshape(weights.shape[2], options.groups, -1)
    return ffi.ordered_sum(over_taps, range(2, 3))[..., 0].T.ravel()


_native = ffi.differentiable(_run_and_save, _pull_back)


# The kernels. The batch may be sharded, and the kernel and the vectors have a batch axis of size 1.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _KernelOptions(Options):
    has: tuple[bool, ...]  # For each field of the epilogue.
    sums_in: Any = None  # The dtype in which XLA is to give the kernel's gradient.
    # Under vmap, JAX makes that gradient a grouped convolution, whose operands XLA would gather.
    mapped: bool = False

    def under_vmap(self, is_mapped: Sequence[bool]) -> "_KernelOptions":
        return dataclasses.replace(self, mapped=True)

    def attributes(self) -> dict[str, int | float]:
        flags = {f"has_{name}": has for name, has in zip(Epilogue._fields, self.has, strict=True)}
        exact = not allows_fast_products(self.precision)
        own = {"groups": self.groups, "relu": self.relu, "exact": exact}
        return self.window.attributes() | flags | own


def _twin(images: jax.Array, kernel: jax.Array, *rest: Any) -> tuple[jax.Array]:
    *given, options = rest
    scale, offset, residual = (given.pop(0) if has else None for has in options.has)
    scale, offset = jax.tree.map(lambda vector: vector[0], (scale, offset))
    epilogue = Epilogue(scale, offset, residual)
    return (plain.convolve(images, kernel[0].astype(images.dtype), epilogue, options),)


def _kernel_gradient_type(x: Any, dy: Any, options: Options) -> list[tuple[tuple[int, ...], Any]]:
    shape = 1, *options.window.taps, x.shape[3] // options.groups, dy.shape[3]
    return [(shape, wide_dtype(x.dtype))]


def _kernel_gradient_twin(x: jax.Array, dy: jax.Array, options: _KernelOptions) -> tuple[jax.Array]:
    ((shape, wide),) = _kernel_gradient_type(x, dy, options)
    x, dy = x.astype(options.sums_in), dy.astype(options.sums_in)
    kernel = jnp.zeros_like(x, shape=shape[1:])
    form = plain.by_taps if options.mapped else plain.slide
    (gradient,) = jax.linear_transpose(lambda kernel: form(x, kernel, options), kernel)(dy)
    return (gradient.astype(wide)[None],)


def _result_type(images: Any, kernel: Any, *rest: Any) -> list[tuple[tuple[int, ...], Any]]:
    return [(plain.result_shape(images, kernel, rest[-1]), images.dtype)]


_on_the_cpu = functools.partial(ffi.Kernel.on_the_cpu, float64=False)
_forward = _on_the_cpu("conv_forward", _twin, _result_type)
_transposed = _on_the_cpu("conv_transposed", _twin, _result_type)
_kernel_gradient = _on_the_cpu("conv_kernel_gradient", _kernel_gradient_twin, _kernel_gradient_type)
