"""Dropout whose mask is a pinned function of the key, drawn again in the backward pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import (
    AnyArray,
    ArrayOrList,
    Checks,
    Implementation,
    is_sequence,
    wide_dtype,
)
from jax_ops._core.unpromised import Tracer
from jax_ops._ops.dropout import philox

Mode = Literal["upscale_in_train", "downscale_in_infer"]
MODES = get_args(Mode)

Axes = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    shape: tuple[int, ...]
    mask_shape: tuple[int, ...]
    upscale: bool = False
    first_index: int = 0  # Lets tests reach far into the stream.

    def attributes(self) -> dict[str, int]:
        return {"upscale": self.upscale, "first_index": self.first_index}


def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    axis: Axes = None,
    mode: Mode = "upscale_in_train",
    deterministic: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Sets random elements of `x` to zero, and saves only the key and the rate for the gradient.

    Args:
        key: One typed or raw PRNG key. May be None if `deterministic`.
        x: A floating-point array.
        rate: The probability of dropping, in [0, 1]. A traced one is clipped to that range.
        axis: The axes along which the mask varies; it is constant along the others. None is all.
        mode: "upscale_in_train" divides kept elements by `1 - rate`. "downscale_in_infer" leaves
            them, and multiplies by `1 - rate` if `deterministic`.
        deterministic: True for evaluation, where nothing is dropped.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX). All give one mask.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> jax_ops.dropout(jax.random.key(0), jnp.ones(6), 0.5).tolist()
        [2.0, 0.0, 2.0, 2.0, 2.0, 2.0]
    """
    check = Checks("dropout")
    x, rate = check.floats("x", x), parse_rate(check, rate)
    upscale = check.choice("mode", mode, MODES) == "upscale_in_train"
    mask_shape = _parse_axes(check, axis, x.shape)
    options = _Options(check.implementation(implementation), x.shape, mask_shape, upscale)
    if check.flag("deterministic", deterministic):
        return _evaluate(x, rate, upscale, options.implementation)
    key = parse_key(check, key)
    if isinstance(rate, np.ndarray) and rate == 0:
        return jnp.asarray(x)
    return _dropout(x, key, rate, options=options)


def dropout_mask(
    key: ArrayLike,
    shape: int | Sequence[int],
    rate: ArrayLike,
    *,
    axis: Axes = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The mask that `dropout` uses for an array of this shape.

    Args:
        key: One typed or raw PRNG key.
        shape: The shape of the array.
        rate: The probability of dropping, in [0, 1].
        axis: The axes along which the mask varies. None is all.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        A bool array of that shape, True where an element is kept.
    """
    check = Checks("dropout_mask")
    extents: Any = shape if is_sequence(shape) else [shape]
    shape = tuple(check.integer("shape", extent, 0) for extent in extents)
    check.addressable("the mask", shape, bool)
    options = _Options(check.implementation(implementation), shape, _parse_axes(check, axis, shape))
    return _dropout_mask(parse_key(check, key), parse_rate(check, rate), options=options)


def dropout_with_mask(
    x: ArrayLike,
    mask: ArrayOrList,
    rate: ArrayLike,
    *,
    mode: Mode = "upscale_in_train",
    deterministic: bool = False,
) -> jax.Array:
    """`dropout` with a stored mask, in plain JAX.

    Whatever the mask holds, rate 0 keeps everything and rate 1 nothing.

    Args:
        x: A floating-point array.
        mask: Broadcasts to the shape of `x`, and keeps where it is not zero.
        rate: The probability of dropping, in [0, 1].
        mode: "upscale_in_train" divides kept elements by `1 - rate`. "downscale_in_infer"
            leaves them, and multiplies by `1 - rate` in evaluation.
        deterministic: True for evaluation, where nothing is dropped.

    Returns:
        An array with the shape and dtype of `x`.
    """
    check = Checks("dropout_with_mask")
    x, rate, mask = check.floats("x", x), parse_rate(check, rate), check.array("mask", mask)
    upscale = check.choice("mode", mode, MODES) == "upscale_in_train"
    pairs = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(extent not in (1, wanted) for extent, wanted in pairs):
        check.refuse("mask", f"broadcast to the shape of x, {x.shape}", f"shape {mask.shape}")
    if check.flag("deterministic", deterministic):
        return _evaluate(x, rate, upscale, "auto")
    keep = mask.astype(bool).reshape((1,) * (x.ndim - mask.ndim) + mask.shape)
    return _apply_stored(x, keep, rate, upscale)


def parse_rate(check: Checks, rate: Any, name: str = "rate") -> AnyArray:
    rate = check.scalar(name, rate)
    if isinstance(rate, Tracer):
        return rate
    rate = np.asarray(rate)
    if not 0 <= float(rate) <= 1:
        check.refuse(name, "be from 0 to 1", rate)
    return rate


def parse_key(check: Checks, key: Any) -> AnyArray:
    expected = "be one typed PRNG key, or a raw uint32 key of 1 to 4 words"
    if not isinstance(key, jax.Array | np.ndarray):
        check.refuse("key", expected, repr(key), TypeError)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and key.dtype != np.uint32:
        check.refuse("key", expected, f"dtype {key.dtype}", TypeError)
    if key.shape not in ([()] if typed else [(1,), (2,), (3,), (4,)]):
        check.refuse("key", expected, f"shape {key.shape}")
    return key


def _parse_axes(check: Checks, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The mask's own shape."""
    if axis is None:
        return shape
    axes = [check.axis("axis", item, shape) for item in (axis if is_sequence(axis) else [axis])]
    if len(set(axes)) < len(axes):
        check.refuse("axis", "name each axis once", repr(axis))
    return tuple(extent if index in axes else 1 for index, extent in enumerate(shape))


def _key_words(key: jax.Array) -> jax.Array:
    """Two words or four. Those that a key lacks count as zero."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if typed:
        # Reading a key's data does not use it up for jax.debug_key_reuse. This idle draw does.
        jax.random.bits(key, (0,), np.uint32)
    words = (jax.random.key_data(key) if typed else key).reshape(-1)[:4]
    return jnp.pad(words, (0, words.size % 2))


def _four_words(words: jax.Array) -> jax.Array:
    return jnp.pad(words.reshape(-1), (0, 4 - words.size))


def _clip_rate(rate: ArrayLike, dtype: Any) -> jax.Array:
    return jnp.clip(jax.lax.stop_gradient(jnp.asarray(rate).astype(wide_dtype(dtype))), 0, 1)


def _evaluate(
    x: AnyArray, rate: AnyArray, upscale: bool, implementation: Implementation
) -> jax.Array:
    return jnp.asarray(x) if upscale else _downscale(x, rate, options=implementation)


@ffi.jit_op(keeps_sharding_of="all axes")
def _downscale(x: jax.Array, rate: jax.Array, options: Implementation) -> jax.Array:
    rate = _clip_rate(rate, x.dtype)
    x = ffi.batched_with(x, rate, implementation=options)
    return (x.astype(rate.dtype) * (1 - rate)).astype(x.dtype)


@ffi.jit_op(keeps_sharding_of="all axes")
def _dropout(x: jax.Array, key: jax.Array, rate: jax.Array, options: _Options) -> jax.Array:
    return (_plain if options.implementation == "xla" else _native)(
        x, _key_words(key), _clip_rate(rate, x.dtype), options
    )


@ffi.jit_op(keeps_sharding_of="no axes")
def _dropout_mask(key: jax.Array, rate: jax.Array, options: _Options) -> jax.Array:
    draw = _plain_mask if options.implementation == "xla" else _native_mask
    keep = draw(_key_words(key), _clip_rate(rate, jnp.float32), options)
    return jnp.broadcast_to(keep, options.shape)


class Dropping(NamedTuple):
    """Dropout inside another op's kernel. Both arrays have a batch axis of size 1."""

    key: jax.Array
    rate: jax.Array

    @classmethod
    def of(cls, key: jax.Array, rate: jax.Array, dtype: Any) -> "Dropping":
        return cls(_four_words(_key_words(key))[None], _clip_rate(rate, dtype)[None])

    def apply(self, x: jax.Array) -> jax.Array:
        """In plain JAX."""
        return _plain(x, self.key[0], self.rate[0], _Options("xla", x.shape, x.shape, True))


# The plain-JAX definition.


def _plain_mask(key: jax.Array, rate: jax.Array, options: _Options) -> jax.Array:
    Checks("dropout").static("the mask", options.mask_shape)
    draws = philox.draws(_four_words(key), options.first_index, options.mask_shape)
    threshold = jnp.round(rate.reshape(()).astype(jnp.float32) * 65536)
    return draws.astype(jnp.float32) >= threshold


def _apply(x: jax.Array, keep: jax.Array, rate: jax.Array, upscale: bool) -> jax.Array:
    """Three rates overrule the mask: 0 and NaN keep every element, and 1 keeps none."""
    keep = (keep | (rate == 0) | jnp.isnan(rate)) & (rate != 1)
    factor = 1 / (1 - rate) if upscale else jnp.ones_like(rate)
    # At 1, an infinite factor would turn the zero gradient into NaN. A rate of NaN must show.
    factor = jnp.where(rate == 1, 1, factor)
    factor = jnp.where(jnp.isnan(rate), jnp.nan, factor)
    return jnp.where(keep, x.astype(rate.dtype) * factor, 0).astype(x.dtype)


@jax.jit(static_argnames="upscale")
def _apply_stored(x: jax.Array, keep: jax.Array, rate: jax.Array, upscale: bool) -> jax.Array:
    # Under explicit sharding JAX's own rules give the result's, from both `x` and the mask.
    if not any(jax.typeof(array).sharding.mesh.explicit_axes for array in (x, keep, rate)):
        x = ffi.batched_with(x, keep, rate)
    return _apply(x, keep, _clip_rate(rate, x.dtype), upscale)


def _plain(x: jax.Array, key: jax.Array, rate: jax.Array, options: _Options) -> jax.Array:
    def run(x: jax.Array, key: jax.Array, rate: jax.Array) -> jax.Array:
        return _apply(x, _plain_mask(key, rate, options), rate, options.upscale)

    # Like the kernel, draw the mask again rather than save it.
    return jax.checkpoint(run, prevent_cse=False)(x, key, rate)


# The kernels. Every axis may be sharded.

_dropout_kernel = ffi.Kernel(
    "dropout",
    twin=lambda *arguments: (_plain(*arguments),),
    results=lambda x, *_: [(x.shape, x.dtype)],
    indexed=True,
)
_mask_kernel = ffi.Kernel(
    "dropout_mask",
    twin=lambda *arguments: (_plain_mask(*arguments),),
    results=lambda key, rate, options: [(options.mask_shape, np.dtype(bool))],
    indexed=True,
)


def _run_kernel(kernel: ffi.Kernel, *operands: jax.Array, options: _Options) -> jax.Array:
    *data, key, rate = operands
    axes = range(len(options.shape))
    shared = jax.lax.expand_dims(key, axes), jax.lax.expand_dims(rate, axes)
    return kernel(*data, *shared, options=options, split=len(axes))[0]


def _native_mask(key: jax.Array, rate: jax.Array, options: _Options) -> jax.Array:
    return _run_kernel(_mask_kernel, key, rate.astype(jnp.float32), options=options)


def _native_forward(
    x: jax.Array, key: jax.Array, rate: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    if options.mask_shape == options.shape:
        return _run_kernel(_dropout_kernel, x, key, rate, options=options), (key, rate)
    # A mask that repeats is small: drawn once, XLA fuses its use into the neighbouring ops.
    return _apply(x, _native_mask(key, rate, options), rate, options.upscale), (key, rate)


def _native_backward(options: _Options, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    key, rate = saved
    return _native_forward(dy, key, rate, options)[0], None, None


_native = ffi.differentiable(_native_forward, _native_backward)
