"""Group normalisation fused with SiLU."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops import _ffi
from jax_ops._checks import AnyArray, ArrayOrList, Checks, Implementation, wide_dtype


@dataclasses.dataclass(frozen=True)
class Options(_ffi.Options):
    num_groups: int
    epsilon: float

    def attributes(self) -> dict[str, int | float]:
        return {"num_groups": self.num_groups, "epsilon": self.epsilon}


def group_norm_silu(
    x: ArrayLike,
    scale: ArrayOrList,
    bias: ArrayOrList,
    *,
    num_groups: int = 32,
    epsilon: float = 1e-5,
    shift: ArrayOrList | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`silu(group_norm(x + shift) * scale + bias)`, saving only `x` and the statistics.

    Args:
        x: `(N, *spatial, C)`.
        scale: `(C,)`.
        bias: `(C,)`.
        num_groups: A group is `C / num_groups` adjacent channels at all positions of one sample.
        epsilon: A static positive number, added to the biased variance.
        shift: `(N, C)`, added at every position first, as a time embedding is. Differentiable.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> x = jnp.array([[[1.0], [3.0]]])  # One sample, two positions, one channel.
        >>> y = jax_ops.group_norm_silu(x, [1], [0], num_groups=1)
        >>> [round(value, 3) for value in y.ravel().tolist()]  # silu(-1) and silu(1)
        [-0.269, 0.731]
    """
    check = Checks("group_norm_silu")
    x = check.floats("x", x)
    if x.ndim < 2:
        check.refuse("x", "have shape (N, *spatial, C)", x.shape)

    def parameter(name: str, value: Any, *shape: int) -> AnyArray:
        array = check.reals(name, value)
        check.shape(name, array, *shape, x.shape[-1], why=f"for x {x.shape}")
        return array

    shift = None if shift is None else parameter("shift", shift, x.shape[0])
    options = Options(
        check.implementation(implementation),
        parse_groups(check, num_groups, x.shape[-1]),
        check.positive("epsilon", epsilon),
    )
    scale, bias = parameter("scale", scale), parameter("bias", bias)
    return _group_norm_silu(x, scale, bias, shift, options=options)


def parse_groups(check: Checks, num_groups: Any, *channel_counts: int) -> int:
    groups = check.integer("num_groups", num_groups, 1)
    for channels in channel_counts:
        if channels % groups:
            check.refuse("num_groups", f"divide the {channels} channels", groups)
    return groups


@_ffi.jit_op(keeps_sharding_of="the batch")
def _group_norm_silu(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array | None, options: Options
) -> jax.Array:
    run = plain if options.implementation == "xla" else _native
    return run(x, *align(x, scale, bias, shift), options)


def _flatten(x: jax.Array) -> jax.Array:
    """To (N, positions, C), the shape that the kernels and their twins take."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])


def align(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """In the wide dtype, with a batch axis: of size 1, but for a shift that differs by sample."""
    wide = wide_dtype(x.dtype)
    scale, bias = scale.astype(wide)[None], bias.astype(wide)[None]
    return scale, bias, jnp.zeros_like(scale) if shift is None else shift.astype(wide)


# The plain-JAX definition. csrc/group_norm/ explains the statistics, which are (N, 4, C).


def _mean(x: jax.Array) -> jax.Array:
    """Over positions, of which there may be none."""
    return x.sum(1) / max(x.shape[1], 1)


def _group_mean(values: jax.Array, options: Options) -> jax.Array:
    """Gives each of (N, C) values its group's mean."""
    width = values.shape[1] // options.num_groups
    groups = values.reshape(values.shape[0], options.num_groups, width)
    # About the first, so that equal values have exactly their own mean.
    first = jax.lax.stop_gradient(groups[..., :1])
    means = first + (groups - first).sum(2, keepdims=True) / max(width, 1)
    return jnp.broadcast_to(means, groups.shape).reshape(values.shape)


def _statistics(x: jax.Array, scale: jax.Array, shift: jax.Array, options: Options) -> jax.Array:
    x = x.astype(shift.dtype)
    pivot = jax.lax.stop_gradient(_mean(x[:, :1]))
    mean = pivot + _mean(x - pivot[:, None])
    shift -= _group_mean(shift, options)  # What a whole group shares changes nothing.
    centre = _group_mean(mean + shift, options) - shift
    variance = _group_mean(_mean(jnp.square(x - centre[:, None])), options)
    inverse_deviation = jnp.where(jnp.isinf(variance), jnp.nan, 1) * jax.lax.rsqrt(
        variance + options.epsilon
    )
    normalised_mean, gain = (mean - centre) * inverse_deviation, scale * inverse_deviation
    return jnp.stack([centre, inverse_deviation, normalised_mean, gain], 1)


def _normalise(x: jax.Array, statistics: jax.Array) -> jax.Array:
    return (x.astype(statistics.dtype) - statistics[:, :1]) * statistics[:, 1:2]


def _output(x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: jax.Array) -> jax.Array:
    return jax.nn.silu(_normalise(x, statistics) * scale[:, None] + bias[:, None]).astype(x.dtype)


def _plain_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array]:
    statistics = _statistics(x, scale, shift, options)
    return _output(x, scale, bias, statistics), statistics


def plain(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> jax.Array:
    # Widened once, so that the parts of its gradient are added before they are rounded.
    y, _ = _plain_forward(_flatten(x).astype(scale.dtype), scale, bias, shift, options)
    return y.reshape(x.shape).astype(x.dtype)


def _plain_backward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    statistics: jax.Array,
    dy: jax.Array,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    normalised = _normalise(x, statistics)
    _, through_silu = jax.vjp(jax.nn.silu, normalised * scale[:, None] + bias[:, None])
    (dz,) = through_silu(dy.astype(scale.dtype))
    first, second = (
        _group_mean(scale * _mean(terms), options)[:, None] for terms in (dz, dz * normalised)
    )
    dx = statistics[:, 1:2] * (dz * scale[:, None] - first - normalised * second)
    return dx.astype(x.dtype), jnp.stack([(dz * normalised).sum(1), dz.sum(1), dx.sum(1)], 1)


# The kernels. The batch may be sharded.


def _x_and_rows(rows: int) -> Callable[..., list[tuple[tuple[int, ...], Any]]]:
    return lambda x, scale, *_: [(x.shape, x.dtype), ((x.shape[0], rows, x.shape[2]), scale.dtype)]


_forward = _ffi.Kernel("group_norm_forward", twin=_plain_forward, results=_x_and_rows(4))
_backward = _ffi.Kernel("group_norm_backward", twin=_plain_backward, results=_x_and_rows(3))
_recompute = _ffi.Kernel(
    "group_norm_recompute",
    twin=lambda x, scale, bias, statistics, *_: (_output(x, scale, bias, statistics),),
    results=lambda x, *_: [(x.shape, x.dtype)],
)


def native_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> tuple[jax.Array, tuple[Any, ...]]:
    y, statistics = _forward(_flatten(x), scale, bias, shift, options=options, split=1)
    # The empty array keeps the batch size of `shift`, and none of its values.
    return y.reshape(x.shape), (x, (scale, bias, statistics), shift[:, :0])


def native_recompute(options: Options, saved: Any, after: jax.Array) -> jax.Array:
    """The result again. XLA would run this early, and hold the result, if it did not wait."""
    x, operands, _ = saved
    return _recompute(_flatten(x), *operands, after, options=options, split=1)[0].reshape(x.shape)


def native_backward(options: Options, saved: Any, dy: jax.Array) -> tuple[jax.Array, ...]:
    x, operands, shift = saved
    dx, gradients = _backward(_flatten(x), *operands, _flatten(dy), options=options, split=1)
    total = _ffi.ordered_sum(gradients, range(1))
    return (
        dx.reshape(x.shape),
        total[:, 0],
        total[:, 1],
        (total if shift.shape[0] == 1 else gradients)[:, 2],
    )


_native = _ffi.differentiable(native_forward, native_backward)
