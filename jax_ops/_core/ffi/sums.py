"""Sums whose bits do not depend on the number of threads, as XLA's do on the CPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core.checks import FLOAT_DTYPES, Implementation, wide_dtype
from jax_ops._core.ffi.kernel import Kernel, Options
from jax_ops._core.unpromised import Primitive, ShapedArray, ad, batching, mlir


@dataclasses.dataclass(frozen=True)
class _Options(Options):
    axes: range


def _total_type(x: Any, options: _Options) -> list[tuple[list[int], Any]]:
    shape = [1 if axis in options.axes else extent for axis, extent in enumerate(x.shape)]
    return [(shape, wide_dtype(x.dtype))]


_sum = Kernel(
    "ordered_sum",
    twin=lambda x, options: (x.astype(wide_dtype(x.dtype)).sum(options.axes, keepdims=True),),
    results=_total_type,
)


def ordered_sum(x: jax.Array, axes: range) -> jax.Array:
    """The sum over adjacent axes, which stay with size 1, in the wide dtype."""
    if all(x.shape[axis] == 1 for axis in axes):
        return x.astype(wide_dtype(x.dtype))
    return _sum(x, options=_Options("auto", axes), split=x.ndim)[0]


def repeat(x: jax.Array, count: int, implementation: Implementation = "auto") -> jax.Array:
    """`count` copies of `x` along a new first axis. Its gradient is an ordered sum."""
    # The kernel takes no integers, complex numbers or floats of 8 bits.
    if implementation == "xla" or x.dtype not in FLOAT_DTYPES:
        return _copies(x, count)
    return _repeat_p.bind(x, count=count)


def _copies(x: jax.Array, count: int) -> jax.Array:
    return jax.lax.broadcast(x, (count,))


def _repeated_type(x: ShapedArray, count: int) -> ShapedArray:
    sharding = x.sharding.update(spec=jax.P(None, *x.sharding.spec))
    return x.update(shape=(count, *x.shape), sharding=sharding)


def _batch_repeat(operands: Sequence[Any], axes: Sequence[int], count: int) -> tuple[Any, int]:
    return repeat(operands[0], count), axes[0] + 1


def _transpose_repeat(cotangent: Any, x: Any, count: int) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None]
    (total,) = _sum(cotangent, options=_Options("auto", range(1)), split=cotangent.ndim)
    return [total[0].astype(cotangent.dtype)]


_repeat_p = Primitive("jax_ops_repeat")
_repeat_p.def_impl(_copies)
_repeat_p.def_abstract_eval(_repeated_type)
batching.primitive_batchers[_repeat_p] = _batch_repeat
ad.deflinear2(_repeat_p, _transpose_repeat)
mlir.register_lowering(_repeat_p, mlir.lower_fun(_copies, multiple_results=False))


def batched_with(x: jax.Array, *others: Any, implementation: Implementation = "auto") -> jax.Array:
    """`x` itself, but for a `vmap` over any of the others, which repeats it for each member.

    JAX would sum the gradient of an array that the members share with XLA's reduction. This makes
    it an ordered sum.
    """
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return _batched_with_p.bind(x, *others, implementation=implementation)


def batched_together(*arrays: Any) -> tuple[Any, ...]:
    """Each array, or pytree of arrays, `batched_with` all the rest."""
    leaves = jax.tree.leaves(arrays)
    return jax.tree.map(lambda x: batched_with(x, *leaves), arrays)


def _batch_with(
    operands: Sequence[Any], axes: Sequence[int | None], implementation: Implementation
) -> tuple[Any, int]:
    (x, *others), axis = operands, axes[0]
    if axis is None:
        pairs = zip(operands, axes, strict=True)
        count = next(other.shape[mapped] for other, mapped in pairs if mapped is not None)
        x, axis = repeat(x, count, implementation), 0
    return batched_with(x, *others, implementation=implementation), axis


def _batched_with_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """The tangent goes by itself, or the others would be saved for the backward pass."""
    return batched_with(*primals, **params), tangents[0]


def _transpose_batched_with(cotangent: Any, x: Any, *others: Any, **_: Any) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(x) else None, *[None] * len(others)]


_batched_with_p = Primitive("jax_ops_batched_with")
_batched_with_p.def_impl(lambda x, *others, **_: x)
_batched_with_p.def_abstract_eval(lambda x, *others, **_: x)
batching.primitive_batchers[_batched_with_p] = _batch_with
ad.primitive_jvps[_batched_with_p] = _batched_with_jvp
ad.primitive_transposes[_batched_with_p] = _transpose_batched_with
mlir.register_lowering(_batched_with_p, lambda ctx, x, *others, **_: [x])
