"""Learned step size quantisation (Esser et al., 2020), with a zero point (Bhalgat et al., 2020)."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops import _ffi
from jax_ops._checks import AnyArray, ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._xla_tricks import divide_exactly, straight_through

Convention = Literal["lsq", "megengine", "torch"]
CONVENTIONS = get_args(Convention)


@dataclasses.dataclass(frozen=True)
class _Options(_ffi.Options):
    qmin: int
    qmax: int
    axis: int | None
    convention: Convention
    codes: bool = False  # Whether the forward kernel gives the codes, as floats.

    def attributes(self) -> dict[str, int]:
        convention = CONVENTIONS.index(self.convention)
        return {"qmin": self.qmin, "qmax": self.qmax, "convention": convention, "codes": self.codes}


def lsq(
    x: ArrayLike,
    scale: ArrayOrList,
    zero_point: ArrayOrList | None = None,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    grad_scale: ArrayLike = 1.0,
    convention: Convention = "lsq",
    implementation: Implementation = "auto",
) -> jax.Array:
    """Rounds `x` to a grid whose step and zero point can be learned.

    Args:
        x: A floating-point array.
        scale: The step: a scalar, or a vector of length `x.shape[axis]`.
        zero_point: The code of zero, likewise. None is 0.
        qmin: The lowest code.
        qmax: The highest code.
        axis: The axis that vector parameters follow.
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
    arrays, options = _parse(check, x, scale, zero_point, qmin, qmax, axis, convention)
    options = dataclasses.replace(options, implementation=check.implementation(implementation))
    return _lsq(*arrays, check.scalar("grad_scale", grad_scale), options=options)


def lsq_quantize(
    x: ArrayLike,
    scale: ArrayOrList,
    zero_point: ArrayOrList | None = None,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    convention: Convention = "lsq",
) -> jax.Array:
    """The integer codes behind `lsq` with the same arguments.

    They have the smallest dtype of 8 to 32 bits that holds the range, unsigned if `qmin >= 0`.
    NaN gets the code nearest 0.

    Args:
        x: A floating-point array.
        scale: The step: a scalar, or a vector of length `x.shape[axis]`.
        zero_point: The code of zero, likewise. None is 0.
        qmin: The lowest code.
        qmax: The highest code.
        axis: The axis that vector parameters follow.
        convention: Whose rounding and gradients: "lsq" (the papers), "megengine" or "torch".

    Returns:
        Integers, in the shape of `x`.

    Examples:
        >>> jax_ops.lsq_quantize(jnp.array([-0.3, 0.6, 9.0]), 0.5, qmin=-4, qmax=3)
        Array([-1,  1,  3], dtype=int8)
    """
    check = Checks("lsq_quantize")
    arrays, options = _parse(check, x, scale, zero_point, qmin, qmax, axis, convention)
    return _lsq_quantize(*arrays, options=dataclasses.replace(options, codes=True))


def lsq_init(x: ArrayLike, *, qmin: int, qmax: int, axis: int | None = None) -> jax.Array:
    """A first step size for `x`: `2 * mean(|x|) / sqrt(qmax)`, and at least 1e-8.

    Args:
        x: A floating-point array.
        qmin: The lowest code.
        qmax: The highest code, at least 1.
        axis: For a step at each index along it. None gives one step.

    Returns:
        A float32 scalar, or a vector of length `x.shape[axis]`.
    """
    check = Checks("lsq_init")
    x = jnp.asarray(check.floats("x", x))
    _, qmax = _parse_range(check, qmin, qmax)
    check.integer("qmax", qmax, 1)
    axis = None if axis is None else check.axis("axis", axis, x.shape)
    others = [other for other in range(x.ndim) if other != axis]
    count = max(math.prod(x.shape[other] for other in others), 1)
    # Scaled before the sum, which could overflow.
    terms = jnp.abs(x).astype(wide_dtype(x.dtype)) * (2 / (count * math.sqrt(qmax)))
    return jnp.maximum(terms.sum(others), 1e-8).astype(jnp.float32)


def _parse_range(check: Checks, qmin: Any, qmax: Any) -> tuple[int, int]:
    qmin = check.integer("qmin", qmin, -(2**31), 2**32 - 2)
    qmax = check.integer("qmax", qmax, -(2**31), 2**31 - 1 if qmin < 0 else 2**32 - 1)
    if qmax <= qmin:
        check.refuse("qmax", f"be above qmin = {qmin}", qmax)
    return qmin, qmax


def _parse(
    check: Checks,
    x: Any,
    scale: Any,
    zero_point: Any,
    qmin: Any,
    qmax: Any,
    axis: Any,
    convention: Any,
) -> tuple[tuple[AnyArray, AnyArray, AnyArray | None], _Options]:
    x = check.floats("x", x)
    axis = None if axis is None else check.axis("axis", axis, x.shape)

    def parameter(name: str, value: Any) -> AnyArray:
        array = check.reals(name, value)
        if array.ndim and axis is None:
            check.refuse(name, "be a scalar when axis is None", f"shape {array.shape}")
        if array.ndim:
            why = f"to follow axis {axis} of x {x.shape}, or be a scalar"
            check.shape(name, array, x.shape[axis], why=why)
        return array

    zero_point = None if zero_point is None else parameter("zero_point", zero_point)
    convention = check.choice("convention", convention, CONVENTIONS)
    options = _Options("auto", *_parse_range(check, qmin, qmax), axis, convention)
    return (x, parameter("scale", scale), zero_point), options


def _align(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array | None, options: _Options
) -> list[jax.Array]:
    """Both parameters in the wide dtype, and in one shape that has the rank of `x`."""
    pair = scale, jnp.zeros_like(scale, shape=()) if zero_point is None else zero_point
    vector = jax.lax.broadcast_shapes(*(value.shape for value in pair))
    shape = [n if vector and axis == options.axis else 1 for axis, n in enumerate(x.shape)]
    wide = wide_dtype(x.dtype)

    def aligned(value: jax.Array) -> jax.Array:
        value = value.astype(wide)
        if value.shape != vector:
            value = _ffi.repeat(value, vector[0], options.implementation)
        return value.reshape(shape)

    return [aligned(value) for value in pair]


@_ffi.jit_op(keeps_sharding_of="all axes")
def _lsq(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    grad_scale: jax.Array,
    options: _Options,
) -> jax.Array:
    grad_scale = jax.lax.stop_gradient(grad_scale).astype(wide_dtype(x.dtype))

    def with_scaled_gradient(value: jax.Array) -> jax.Array:
        path = _ffi.batched_with(value, grad_scale, implementation=options.implementation)
        return straight_through(value, slope_of=grad_scale * path)

    scale, zero_point = map(with_scaled_gradient, _align(x, scale, zero_point, options))
    return (_plain if options.implementation == "xla" else _native)(x, scale, zero_point, options)


@_ffi.jit_op(keeps_sharding_of="all axes")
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
    operands = x.astype(wide_dtype(x.dtype)), *_align(x, scale, zero_point, options)
    (code,) = _forward(*jax.lax.stop_gradient(operands), options=options, split=x.ndim)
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
    (y,) = _forward(*primals, options=dataclasses.replace(options, implementation="xla"))
    return y, dy.astype(x.dtype)


def _plain_backward(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, dy: jax.Array, options: _Options
) -> tuple[jax.Array, jax.Array]:
    quantised, wide_dy = _quantise(x, scale, zero_point, options), dy.astype(scale.dtype)
    axes = [axis for axis, extent in enumerate(scale.shape) if extent == 1]
    terms = wide_dy * quantised.error, jnp.where(quantised.inside, 0, wide_dy)
    sums = jnp.stack([term.sum(axes, keepdims=True) for term in terms], -1)
    return jnp.where(quantised.inside, dy, 0), sums


# The kernels. Every axis of x may be sharded.

_forward = _ffi.Kernel(
    "lsq_forward",
    twin=lambda *arguments: (_plain(*arguments),),
    results=lambda x, *_: [(x.shape, x.dtype)],
)
_backward = _ffi.Kernel(
    "lsq_backward",
    twin=_plain_backward,
    results=lambda x, scale, *_: [(x.shape, x.dtype), ((*scale.shape, 2), scale.dtype)],
)


def _native_forward(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    (y,) = _forward(x, scale, zero_point, options=options, split=x.ndim)
    return y, (x, scale, zero_point)


def _native_backward(options: _Options, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, scale, zero_point = saved
    dx, sums = _backward(x, scale, zero_point, dy, options=options, split=x.ndim)
    return dx, sums[..., 0], -scale * sums[..., 1]


_native = _ffi.differentiable(_native_forward, _native_backward)
