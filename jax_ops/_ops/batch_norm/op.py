"""Batch normalisation over the rows of a mask, fused with a residual sum and a ReLU.

Unlike the other ops, this one sums over a named axis between its kernels. So its derivative is two
linear maps, whose transposes are the backward kernels. All that lies between the kernels is plain
JAX on vectors of channels.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import wide_dtype
from jax_ops._core.xla_tricks import straight_through


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    axis_name: Hashable | None
    relu: bool
    has_residual: bool

    def attributes(self) -> dict[str, int | float]:
        return {"relu": self.relu, "has_residual": self.has_residual}


class Statistics(NamedTuple):
    mean: jax.Array
    variance: jax.Array


class _Inputs(NamedTuple):
    x: jax.Array
    residual: jax.Array | None
    scale: jax.Array
    bias: jax.Array
    given: Statistics | None
    epsilon: jax.Array


@ffi.jit_op(keeps_sharding_of="all axes", whole_results=2)
def batch_norm(
    x: jax.Array,
    mask: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None,
    given: Statistics | None,
    epsilon: ArrayLike,
    options: Options,
) -> Any:
    """The result, the statistics that it used, and the number of real rows that they come from.

    Without `given` statistics, it takes those of the batch. The arguments are not checked.
    """
    rows = range(x.ndim - 1)
    vectors = jax.tree.map(
        lambda vector: jax.lax.expand_dims(vector.astype(wide_dtype(x.dtype)), rows),
        (scale, bias, given),
    )
    count = _total(mask.sum(dtype=jnp.int32), options) if given is None else jnp.int32(0)
    run = _normalise if options.implementation == "xla" else _with_native_derivative
    scale, bias, given = vectors
    inputs = _Inputs(x, residual, scale, bias, given, jnp.asarray(epsilon, scale.dtype))
    y, statistics = run(inputs, mask, count, options)
    statistics = jax.tree.map(lambda vector: jax.lax.squeeze(vector, rows), statistics)
    # The statistics leave only for the running averages, which take no gradient.
    return y, jax.lax.stop_gradient(statistics), count


@ffi.jit_op(keeps_sharding_of="all axes", whole_results=1)
def of_whole_batch(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None,
    epsilon: ArrayLike,
    options: Options,
) -> Any:
    """The result where every row is real, and the batch's statistics, which have a gradient."""
    mask = jnp.ones_like(x, bool, shape=x.shape[:-1])
    y, (mean, variance), _ = batch_norm(
        x, mask, scale, bias, residual, None, epsilon, options=options
    )
    # Few programs use this gradient. It is plain JAX, and is dropped from the others.
    centred, rows = (
        x.astype(mean.dtype) - jax.lax.broadcast_to_rank(mean, x.ndim),
        tuple(range(x.ndim - 1)),
    )
    return y, Statistics(
        straight_through(mean, slope_of=centred.mean(rows)),
        straight_through(variance, slope_of=centred.var(rows)),
    )


def _total(own: jax.Array, options: Options) -> jax.Array:
    return own if options.axis_name is None else jax.lax.psum(own, options.axis_name)


def _means(sums: jax.Array, count: jax.Array, options: Options) -> tuple[jax.Array, ...]:
    """From a kernel's two sums for each channel."""
    return jnp.unstack(_total(sums, options) / jnp.maximum(count, 1).astype(sums.dtype), axis=-2)


def _gain(scale: jax.Array, variance: jax.Array, epsilon: jax.Array) -> jax.Array:
    return scale * jax.lax.rsqrt(variance + epsilon)


def _normalise(
    inputs: _Inputs, mask: jax.Array, count: jax.Array, options: Options
) -> tuple[jax.Array, Statistics]:
    x, residual, scale, bias, statistics, epsilon = inputs
    if options.implementation == "xla":
        # Widened once, so that the parts of its gradient are added before they are rounded.
        x = x.astype(scale.dtype)

    def call(kernel: ffi.Kernel, twin: Any, *rest: jax.Array) -> jax.Array:
        if options.implementation == "xla":
            return twin(x, mask, *rest, options)[0]
        return kernel(x, mask, *rest, options=options, split=mask.ndim)[0]

    def moments(centre: jax.Array) -> tuple[jax.Array, ...]:
        return _means(call(_moments, _moments_twin, centre), count, options)

    if statistics is None:
        # About a first mean, since squares about zero would lose the variance beside a large mean.
        centre = jax.lax.stop_gradient(moments(jnp.zeros(scale.shape, scale.dtype))[0])
        error, square = moments(centre)
        statistics = Statistics(centre + error, jnp.maximum(square - error * error, 0))
    gain = _gain(scale, statistics.variance, epsilon)
    optional = () if residual is None else (residual,)
    y = call(_forward, _forward_twin, statistics.mean, gain, bias, *optional)
    return y.astype(inputs.x.dtype), statistics


_with_native_derivative = jax.custom_jvp(_normalise, nondiff_argnums=(3,))


@_with_native_derivative.defjvp
def _derivative(options: Options, primals: Any, tangents: Any) -> Any:
    inputs, mask, count = primals
    y, statistics = _normalise(inputs, mask, count, options)
    # Under vmap, this gives each member its own change of a shared input, which the kernels need.
    nothing_of_y = y[..., :0]
    changes = jax.tree.map(lambda change: ffi.batched_with(change, nothing_of_y), tangents[0])
    gain = _gain(inputs.scale, statistics.variance, inputs.epsilon)
    saved = inputs.x, mask, statistics.mean, gain, *[y] * options.relu
    layout: Any = {"options": options, "split": mask.ndim}

    direct, sums = _direct_change(*saved, *jax.tree.leaves(changes[:2]), **layout)
    moved = changes.given
    if moved is None:
        of_mean, covariance = _means(sums, count, options)
        moved = Statistics(of_mean, 2 * covariance)
    _, of_gain = jax.jvp(
        _gain,
        (inputs.scale, statistics.variance, inputs.epsilon),
        (changes.scale, moved.variance, changes.epsilon),
    )
    line = jnp.stack([changes.bias - gain * moved.mean, of_gain], -2)
    (through_vectors,) = _change_by_vectors(*saved, line, **layout)
    return (y, statistics), (direct + through_vectors, jax.tree.map(jnp.zeros_like, statistics))


# The kernels and their twins. csrc/batch_norm/problem.h has the formulas. Each takes x, the mask
# and the centre first. The rows may be sharded.


def _real(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None], values, 0)


def _centred(x: jax.Array, mask: jax.Array, centre: jax.Array) -> jax.Array:
    return _real(x.astype(centre.dtype) - centre, mask)


def _two_sums(first: jax.Array, centred: jax.Array) -> jax.Array:
    rows = range(first.ndim - 1)
    return jnp.stack([terms.sum(rows, keepdims=True) for terms in (first, first * centred)], -2)


def _line(offset_and_slope: jax.Array, centred: jax.Array) -> jax.Array:
    offset, slope = jnp.unstack(offset_and_slope, axis=-2)
    return offset + slope * centred


def _moments_twin(x: jax.Array, mask: jax.Array, centre: jax.Array, _: Options) -> Any:
    centred = _centred(x, mask, centre)
    return (_two_sums(centred, centred),)


def _forward_twin(x: Any, mask: Any, centre: Any, gain: Any, offset: Any, *rest: Any) -> Any:
    *residual, options = rest
    z = _centred(x, mask, centre) * gain + offset
    z = _real(z + residual[0].astype(z.dtype) if residual else z, mask)
    return ((jax.nn.relu(z) if options.relu else z).astype(x.dtype),)


class _Saved(NamedTuple):
    """The constants of the linear maps, from the first operands of their twins."""

    dtype: Any
    mask: jax.Array
    centred: jax.Array
    gain: jax.Array
    passes: jax.Array  # Where the mask and the ReLU let a change through.
    options: Options

    @classmethod
    def split_off(cls, x: Any, mask: Any, centre: Any, gain: Any, *rest: Any) -> Any:
        """The constants, and the linear operands in the wide dtype."""
        *linear, options = rest
        passes = mask[..., None] & (linear.pop(0) > 0 if options.relu else True)
        saved = cls(x.dtype, mask, _centred(x, mask, centre), gain, passes, options)
        return saved, *(operand.astype(gain.dtype) for operand in linear)

    def gate(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.passes, values, 0)


def _direct_change_twin(*operands: Any) -> Any:
    """The change of y at fixed statistics, and the sums that give the change of those."""
    saved, of_x, *of_residual = _Saved.split_off(*operands)
    of_y = saved.gate(sum(of_residual, of_x * saved.gain))
    return of_y.astype(saved.dtype), _two_sums(_real(of_x, saved.mask), saved.centred)


def _backward_twin(*operands: Any) -> Any:
    saved, dy, correction = _Saved.split_off(*operands)
    dz = saved.gate(dy)
    dx = _real(dz * saved.gain + _line(correction, saved.centred), saved.mask)
    return (dx.astype(saved.dtype), dz.astype(saved.dtype))[: 1 + saved.options.has_residual]


def _change_by_vectors_twin(*operands: Any) -> Any:
    saved, line = _Saved.split_off(*operands)
    return (saved.gate(_line(line, saved.centred)).astype(saved.dtype),)


def _gradient_sums_twin(*operands: Any) -> Any:
    saved, dy = _Saved.split_off(*operands)
    return (_two_sums(saved.gate(dy), saved.centred),)


def _like_x(x: Any, *_: Any) -> list[tuple[tuple[int, ...], Any]]:
    return [(x.shape, x.dtype)]


def _sums_type(x: Any, mask: Any, centre: Any, *_: Any) -> list[tuple[tuple[int, ...], Any]]:
    return [((*centre.shape[:-1], 2, x.shape[-1]), centre.dtype)]


_moments = ffi.Kernel("batch_norm_moments", twin=_moments_twin, results=_sums_type)
_forward = ffi.Kernel("batch_norm_forward", twin=_forward_twin, results=_like_x)
_gradient_sums = ffi.Kernel(
    "batch_norm_gradient_sums", twin=_gradient_sums_twin, results=_sums_type
)
_backward = ffi.Kernel(
    "batch_norm_backward",
    twin=_backward_twin,
    results=lambda x, *rest: _like_x(x) * (1 + rest[-1].has_residual),
)
# Only forward mode runs these two.
_direct_change = ffi.Kernel(
    "batch_norm_direct_change",
    twin=_direct_change_twin,
    results=lambda *operands: _like_x(*operands) + _sums_type(*operands),
    platforms=(),
)
_change_by_vectors = ffi.Kernel(
    "batch_norm_change_by_vectors", twin=_change_by_vectors_twin, results=_like_x, platforms=()
)
for _pair in ((_direct_change, _backward), (_change_by_vectors, _gradient_sums)):
    for _kernel, _transpose in (_pair, _pair[::-1]):
        _kernel.transposes_to(_transpose, constants=lambda options: 4 + options.relu)
