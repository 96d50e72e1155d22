"""Group normalisation fused with SiLU."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, ArrayOrList, Checks, Implementation, wide_dtype
from jax_ops._ops.dropout.op import Dropping


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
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


@ffi.jit_op(keeps_sharding_of="the batch")
def _group_norm_silu(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array | None, options: Options
) -> jax.Array:
    run = plain if options.implementation == "xla" else _native
    return run(x, *align(x, scale, bias, shift), options)


def unchecked(x: jax.Array, scale: Any, bias: Any, shift: Any, options: Options) -> jax.Array:
    """`group_norm_silu`, whose scale and bias may also have a row for each sample."""
    return _group_norm_silu(x, scale, bias, shift, options=options)


def flatten(x: jax.Array) -> jax.Array:
    """To (N, positions, C), the shape that the kernels and their twins take."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])


def align(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """In the wide dtype, with a batch axis: of size 1, but for those that differ by sample."""
    wide = wide_dtype(x.dtype)
    scale, bias = jnp.atleast_2d(scale.astype(wide), bias.astype(wide))
    return (
        scale,
        bias,
        jnp.zeros_like(scale, shape=(1, x.shape[-1])) if shift is None else shift.astype(wide),
    )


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


def output(x: jax.Array, scale: jax.Array, bias: jax.Array, statistics: jax.Array) -> jax.Array:
    return jax.nn.silu(_normalise(x, statistics) * scale[:, None] + bias[:, None]).astype(x.dtype)


def plain_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array]:
    statistics = _statistics(x, scale, shift, options)
    return output(x, scale, bias, statistics), statistics


def plain(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> jax.Array:
    # Widened once, so that the parts of its gradient are added before they are rounded.
    y, _ = plain_forward(flatten(x).astype(scale.dtype), scale, bias, shift, options)
    return y.reshape(x.shape).astype(x.dtype)


def plain_backward(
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


def dropped(x: jax.Array, dropping: Dropping | None) -> jax.Array:
    return x if dropping is None else dropping.apply(x)


def _split_off(rest: tuple[Any, ...]) -> tuple[Dropping | None, Options]:
    """The last arguments of a twin: perhaps a key and a rate, and the options."""
    return Dropping(*rest[:-1]) if len(rest) > 1 else None, rest[-1]


def _forward_twin(x: jax.Array, scale: Any, bias: Any, shift: Any, *rest: Any) -> Any:
    dropping, options = _split_off(rest)
    y, statistics = plain_forward(x, scale, bias, shift, options)
    return dropped(y, dropping), statistics


def _again_twin(x: Any, scale: Any, bias: Any, statistics: Any, after: Any, *rest: Any) -> Any:
    return (dropped(output(x, scale, bias, statistics), _split_off(rest)[0]),)


def _backward_twin(x: Any, scale: Any, bias: Any, statistics: Any, dy: Any, *rest: Any) -> Any:
    dropping, options = _split_off(rest)
    return plain_backward(x, scale, bias, statistics, dropped(dy, dropping), options)


def _with_and_without_dropout(name: str, twin: Any, results: Any) -> Callable[..., list[jax.Array]]:
    without = ffi.Kernel(f"group_norm_{name}", twin=twin, results=results)
    fused = ffi.Kernel(f"group_norm_dropout_{name}", twin=twin, results=results, indexed=True)

    def run(*operands: jax.Array, dropping: Dropping | None, options: Options) -> list[jax.Array]:
        if dropping is None:
            return without(*operands, options=options, split=1)
        return fused(*operands, *dropping, options=options, split=1)

    return run


_forward = _with_and_without_dropout("forward", _forward_twin, _x_and_rows(4))
_again = _with_and_without_dropout("recompute", _again_twin, lambda x, *_: [(x.shape, x.dtype)])
_backward = _with_and_without_dropout("backward", _backward_twin, _x_and_rows(3))


class Saved(NamedTuple):
    """What the backward pass needs."""

    x: jax.Array
    constants: tuple[jax.Array, jax.Array, jax.Array]  # The scale, the bias and the statistics.
    empty_shift: jax.Array  # It keeps the batch size of `shift`, and none of its values.
    dropping: Dropping | None

    @classmethod
    def of(
        cls, x: Any, scale: Any, bias: Any, shift: Any, statistics: Any, dropping: Any
    ) -> "Saved":
        return cls(x, (scale, bias, statistics), shift[:, :0], dropping)


def run_forward(
    x: jax.Array, scale: Any, bias: Any, shift: Any, dropping: Dropping | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    """The result and the statistics."""
    y, statistics = _forward(flatten(x), scale, bias, shift, dropping=dropping, options=options)
    return y.reshape(x.shape), statistics


def run_again(saved: Saved, options: Options, after: jax.Array) -> jax.Array:
    """The result again. XLA would run this early, and hold the result, if it did not wait."""
    operands = flatten(saved.x), *saved.constants, after
    return _again(*operands, dropping=saved.dropping, options=options)[0].reshape(saved.x.shape)


def run_backward(saved: Saved, dy: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """dx, and each sample's gradients of the scale, the bias and the shift."""
    operands = flatten(saved.x), *saved.constants, flatten(dy)
    dx, gradients = _backward(*operands, dropping=saved.dropping, options=options)
    return dx.reshape(saved.x.shape), gradients


def parameter_gradients(saved: Saved, gradients: jax.Array) -> list[jax.Array]:
    total = ffi.ordered_sum(gradients, range(1))
    parameters = *saved.constants[:2], saved.empty_shift
    return [
        (total if own.shape[0] == 1 else gradients)[:, row] for row, own in enumerate(parameters)
    ]


def _native_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, shift: jax.Array, options: Options
) -> tuple[jax.Array, Saved]:
    y, statistics = run_forward(x, scale, bias, shift, None, options)
    return y, Saved.of(x, scale, bias, shift, statistics, None)


def _native_backward(options: Options, saved: Saved, dy: jax.Array) -> tuple[jax.Array, ...]:
    dx, gradients = run_backward(saved, dy, options)
    return dx, *parameter_gradients(saved, gradients)


_native = ffi.differentiable(_native_forward, _native_backward)
