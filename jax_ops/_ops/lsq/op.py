"""Learned step size quantisation (Esser et al., 2020), with a zero point (Bhalgat et al., 2020)."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._core.xla_tricks import divide_exactly, straight_through
from jax_ops._ops.lsq.grid import Sharing, parse_range

Convention = Literal["lsq", "megengine", "torch"]
CONVENTIONS = get_args(Convention)


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    qmin: int
    qmax: int
    axis: int | None
    block_size: int | None
    convention: Convention
    codes: bool = False  # Whether the forward kernel gives the codes, as floats.

    def attributes(self) -> dict[str, int]:
        convention = CONVENTIONS.index(self.convention)
        limits = {"qmin": self.qmin, "qmax": self.qmax}
        blocks = {} if self.block_size is None else {"block_size": self.block_size}
        return limits | {"convention": convention, "codes": self.codes} | blocks


def lsq(
    x: ArrayLike,
    scale: ArrayOrList,
    zero_point: ArrayOrList | None = None,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    block_size: int | None = None,
    grad_scale: ArrayLike = 1.0,
    convention: Convention = "lsq",
    implementation: Implementation = "auto",
) -> jax.Array:
    """Rounds `x` to a grid whose step and zero point can be learned.

    Args:
        x: A floating-point array.
        scale: The step: a scalar, a vector of length `x.shape[axis]`, or one for each block.
        zero_point: The code of zero, likewise. None is 0.
        qmin: The lowest code.
        qmax: The highest code.
        axis: The axis that vector parameters follow, or that is cut into blocks.
        block_size: For parameters in each block of so many elements along `axis`. They have the
            shape of `x`, but `ceil(x.shape[axis] / block_size)` on that axis.
        grad_scale: A scalar factor on the gradients of `scale` and `zero_point`.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(code - zero_point) * scale`, with the shape and dtype of `x`.

    Examples:
        >>> jax_ops.lsq(jnp.array([-0.3, 0.6, 9.0]), 0.5, qmin=-4, qmax=3).tolist()
        [-0.5, 0.5, 1.5]
    """
    check = Checks("lsq")
    arrays, sharing = _parse_arrays(check, x, scale, zero_point, axis, block_size)
    options = _parse_options(check, sharing, qmin, qmax, convention, implementation)
    return _lsq(*arrays, check.scalar("grad_scale", grad_scale), options=options)


def lsq_quantize(
    x: ArrayLike,
    scale: ArrayOrList,
    zero_point: ArrayOrList | None = None,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    block_size: int | None = None,
    convention: Convention = "lsq",
    implementation: Implementation = "auto",
) -> jax.Array:
    """The integer codes behind `lsq` with the same arguments.

    They have the smallest dtype of 8 to 32 bits that holds the range, unsigned if `qmin >= 0`.
    NaN gets the code nearest 0.

    Args:
        x: A floating-point array.
        scale: The step: a scalar, a vector of length `x.shape[axis]`, or one for each block.
        zero_point: The code of zero, likewise. None is 0.
        qmin: The lowest code.
        qmax: The highest code.
        axis: The axis that vector parameters follow, or that is cut into blocks.
        block_size: For parameters in each block of so many elements along `axis`. They have the
            shape of `x`, but `ceil(x.shape[axis] / block_size)` on that axis.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        Integers, in the shape of `x`.

    Examples:
        >>> jax_ops.lsq_quantize(jnp.array([-0.3, 0.6, 9.0]), 0.5, qmin=-4, qmax=3)
        Array([-1,  1,  3], dtype=int8)
    """
    check = Checks("lsq_quantize")
    arrays, sharing = _parse_arrays(check, x, scale, zero_point, axis, block_size)
    options = _parse_options(check, sharing, qmin, qmax, convention, implementation)
    return _lsq_quantize(*arrays, options=dataclasses.replace(options, codes=True))


def _parse_arrays(
    check: Checks, x: Any, scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> tuple[tuple[AnyArray, AnyArray, AnyArray | None], Sharing]:
    x = check.floats("x", x)
    sharing = Sharing.parse(check, x.shape, axis, block_size)

    def parameter(name: str, value: Any) -> AnyArray:
        array = check.reals(name, value)
        if array.ndim and axis is None:
            check.refuse(name, "be a scalar when axis is None", f"shape {array.shape}")
        if array.ndim:
            purpose = "to follow" if block_size is None else f"for blocks of {block_size} along"
            why = f"{purpose} axis {sharing.axis} of x {x.shape}, or be a scalar"
            check.shape(name, array, *sharing.steps, why=why)
        return array

    zero_point = None if zero_point is None else parameter("zero_point", zero_point)
    return (x, parameter("scale", scale), zero_point), sharing


def _parse_options(
    check: Checks, sharing: Sharing, qmin: Any, qmax: Any, convention: Any, implementation: Any
) -> _Options:
    return _Options(
        check.implementation(implementation),
        *parse_range(check, qmin, qmax),
        sharing.axis,
        sharing.block_size,
        check.choice("convention", convention, CONVENTIONS),
    )


def _arrange(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, options: _Options
) -> tuple[jax.Array, list[jax.Array], _Options]:
    """Views of the arrays that a kernel takes, with the parameters in the wide dtype.

    As a rule, both parameters get one shape that broadcasts to that of `x`, and an absent zero
    point is a single 0 of that rank. Only if the last block is short do the options keep their
    `block_size`. The arrays are then `(..., length, rest)` and `(..., blocks, rest)`.
    """
    if scale.ndim == 0 and (zero_point is None or zero_point.ndim == 0):
        options = dataclasses.replace(options, axis=None, block_size=None)
    sharing = Sharing(x.shape, options.axis, options.block_size)

    def for_each_step(value: jax.Array) -> jax.Array:
        value = value.astype(wide_dtype(x.dtype))
        if value.shape != sharing.steps:
            for extent in reversed(sharing.steps):
                value = ffi.repeat(value, extent, options.implementation)
        return value

    if options.axis is None or not sharing.has_short_block:
        scale = sharing.align(for_each_step(scale))
        if zero_point is None:
            zero_point = jnp.zeros((1,) * scale.ndim, scale.dtype)
        else:
            zero_point = sharing.align(for_each_step(zero_point))
        return sharing.group(x), [scale, zero_point], dataclasses.replace(options, block_size=None)
    if zero_point is None:
        zero_point = jnp.zeros_like(scale, shape=())
    pair = [for_each_step(scale), for_each_step(zero_point)]
    kept, rest = options.axis + 1, math.prod(x.shape[options.axis + 1 :])
    x, *pair = (array.reshape(*array.shape[:kept], rest) for array in (x, *pair))
    return x, pair, options


@ffi.jit_op(keeps_sharding_of="all axes")
def _lsq(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    grad_scale: jax.Array,
    options: _Options,
) -> jax.Array:
    grad_scale = jax.lax.stop_gradient(grad_scale).astype(wide_dtype(x.dtype))

    def with_scaled_gradient(value: jax.Array) -> jax.Array:
        path = ffi.batched_with(value, grad_scale, implementation=options.implementation)
        return straight_through(value, slope_of=grad_scale * path)

    view, parameters, options = _arrange(x, scale, zero_point, options)
    run = _twin if options.implementation == "xla" else _native
    scale, zero_point = map(with_scaled_gradient, parameters)
    return run(view, scale, zero_point, options).reshape(x.shape)


@ffi.jit_op(keeps_sharding_of="all axes")
def _lsq_quantize(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, options: _Options
) -> jax.Array:
    dtypes = ("uint8", "uint16", "uint32") if options.qmin >= 0 else ("int8", "int16", "int32")
    dtype = next(
        info.dtype
        for info in map(jnp.iinfo, dtypes)
        if info.min <= options.qmin and options.qmax <= info.max
    )
    # From the kernel, since XLA's division on a GPU is approximate and could give other codes.
    view, parameters, options = _arrange(x, scale, zero_point, options)
    view, step, zero = jax.lax.stop_gradient([view, *parameters])
    code = _native_forward(view.astype(step.dtype), step, zero, options)[0].reshape(x.shape)
    # Clipping again places NaN's 0, and mends limits that float32 cannot hold.
    limits = np.array([options.qmin, options.qmax], dtype)
    return jnp.clip(jnp.where(jnp.isnan(code), 0, code).astype(dtype), *limits)


# The plain-JAX definition.


class _Quantised(NamedTuple):
    code: jax.Array
    y: jax.Array
    inside: jax.Array
    error: jax.Array  # The derivative of y by the scale.


def _quantise(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, options: _Options
) -> _Quantised:
    low, high = float(options.qmin), float(options.qmax)
    x = x.astype(scale.dtype)

    quotient = x * (1 / scale) if options.convention == "torch" else divide_exactly(x, scale)
    ratio = jax.lax.stop_gradient(quotient)
    if options.convention == "torch":
        whole = jnp.clip(jnp.round(zero_point), low, high)
        zero_point = straight_through(whole, slope_of=zero_point)
        position = jnp.round(ratio) + zero_point
    else:
        position = ratio + zero_point
    inside = (position >= low) & (position <= high)
    code = jax.lax.stop_gradient(jnp.clip(position, low, high))
    if options.convention == "megengine":
        code = jax.lax.round(code, jax.lax.RoundingMethod.AWAY_FROM_ZERO)
    elif options.convention == "lsq":
        code = jnp.round(code)
    steps = code - zero_point
    # An infinite x must not reach the second derivatives through the branch that is not taken.
    ratio = straight_through(ratio, slope_of=jnp.where(inside, x, 0) / scale)
    error = jnp.where(inside, steps - ratio, code if options.convention == "megengine" else steps)
    return _Quantised(code, steps * scale, inside, error)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _plain(x: jax.Array, scale: jax.Array, zero_point: jax.Array, options: _Options) -> jax.Array:
    quantised = _quantise(x, scale, zero_point, options)
    return (quantised.code if options.codes else quantised.y).astype(x.dtype)


@_plain.defjvp
def _plain_jvp(options: _Options, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, scale, zero_point = primals
    dx, dscale, dzero_point = tangents
    quantised = _quantise(x, scale, zero_point, options)
    shift = jnp.where(quantised.inside, dx.astype(scale.dtype), -scale * dzero_point)
    dy = shift + quantised.error * dscale
    (y,) = _BROADCASTING.forward(
        *primals, options=dataclasses.replace(options, implementation="xla")
    )
    return y, dy.astype(x.dtype)


def _plain_backward(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, dy: jax.Array, options: _Options
) -> tuple[jax.Array, jax.Array]:
    quantised, wide_dy = _quantise(x, scale, zero_point, options), dy.astype(scale.dtype)
    axes = [axis for axis, extent in enumerate(scale.shape) if extent == 1]
    terms = wide_dy * quantised.error, jnp.where(quantised.inside, 0, wide_dy)
    sums = jnp.stack([term.sum(axes, keepdims=True) for term in terms], -1)
    return jnp.where(quantised.inside, dy, 0), sums


def _twin(x: jax.Array, scale: jax.Array, zero_point: jax.Array, options: _Options) -> jax.Array:
    if options.block_size is None:
        return _plain(x, scale, zero_point, options)
    blocks = Sharing(x.shape, x.ndim - 2, options.block_size)
    unblocked = dataclasses.replace(options, block_size=None)
    return _plain(x, blocks.spread(scale), blocks.spread(zero_point), unblocked)


def _twin_backward(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, dy: jax.Array, options: _Options
) -> tuple[jax.Array, jax.Array]:
    if options.block_size is None:
        return _plain_backward(x, scale, zero_point, dy, options)
    blocks = Sharing(x.shape, x.ndim - 2, options.block_size)
    dx, terms = _plain_backward(x, blocks.spread(scale), blocks.spread(zero_point), dy, options)
    of_pairs = dataclasses.replace(blocks, shape=terms.shape)
    return dx, of_pairs.group(terms).sum(of_pairs.shared_axes)


# The kernels.


class _Kernels(NamedTuple):
    forward: ffi.Kernel
    backward: ffi.Kernel
    whole_axes: int  # How many last axes may not be sharded.


def _kernels(name: str, whole_axes: int) -> _Kernels:
    forward = ffi.Kernel(
        f"{name}_forward",
        twin=lambda *arguments: (_twin(*arguments),),
        results=lambda x, *_: [(x.shape, x.dtype)],
    )
    backward = ffi.Kernel(
        f"{name}_backward",
        twin=_twin_backward,
        results=lambda x, scale, *_: [(x.shape, x.dtype), ((*scale.shape, 2), scale.dtype)],
    )
    return _Kernels(forward, backward, whole_axes)


_BROADCASTING, _WITH_SHORT_BLOCK = _kernels("lsq", 0), _kernels("lsq_blocks", 2)


def _native_forward(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    kernels = _BROADCASTING if options.block_size is None else _WITH_SHORT_BLOCK
    (y,) = kernels.forward(x, scale, zero_point, options=options, split=x.ndim - kernels.whole_axes)
    return y, (x, scale, zero_point)


def _native_backward(options: _Options, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, scale, zero_point = saved
    kernels = _BROADCASTING if options.block_size is None else _WITH_SHORT_BLOCK
    dx, sums = kernels.backward(*saved, dy, options=options, split=x.ndim - kernels.whole_axes)
    # `_arrange` gives a real zero point the steps' shape, so any other shape is its constant 0.
    is_absent = zero_point.shape != scale.shape
    return dx, sums[..., 0], None if is_absent else -scale * sums[..., 1]


_native = ffi.differentiable(_native_forward, _native_backward)
