"""`y[i] = sum over k of weights[i, k] * x[table[i, k]]`, where -1 adds nothing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import ffi
from jax_ops._core.checks import Implementation, wide_dtype
from jax_ops._core.row_moves import gather, scatter_add


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    x_rows: int


def blend(
    x: jax.Array, weights: jax.Array, table: Any, implementation: Implementation
) -> jax.Array:
    run = _plain if implementation == "xla" else _native
    return run(x, weights.astype(wide_dtype(x.dtype)), table, _Options(implementation, x.shape[0]))


def average(
    x: jax.Array, weights: Any, table: Any, least: float, implementation: Implementation
) -> jax.Array:
    """Divides by `least` plus the weights of the entries that are present."""
    weights = jnp.where(table >= 0, jnp.asarray(weights, wide_dtype(x.dtype)), 0)
    total = weights.sum(1, keepdims=True)
    # With no weight at all, the formula's slope would be 1 / least.
    shares = jnp.where(total > 0, weights / jnp.where(total > 0, total + least, 1), 0)
    return blend(x, shares, table, implementation)


def _plain(x: jax.Array, weights: jax.Array, table: jax.Array, options: _Options) -> jax.Array:
    terms = gather(x.astype(weights.dtype), table, implementation="xla") * weights[..., None]
    return jnp.where(table[..., None] >= 0, terms, 0).sum(1).astype(x.dtype)


def _plain_transposed(
    y: jax.Array, weights: jax.Array, table: jax.Array, options: _Options
) -> tuple[jax.Array]:
    rows = jnp.where(table[..., None] >= 0, y.astype(weights.dtype)[:, None], 0)
    sums = scatter_add(rows * weights[..., None], table, options.x_rows, implementation="xla")
    return (sums.astype(y.dtype),)


_forward = ffi.Kernel(
    "blend_forward",
    twin=lambda *arguments: (_plain(*arguments),),
    results=lambda x, weights, *_: [((weights.shape[0], x.shape[1]), x.dtype)],
)
_transposed = ffi.Kernel(
    "blend_transposed",
    twin=_plain_transposed,
    results=lambda y, weights, table, options: [((options.x_rows, y.shape[1]), y.dtype)],
)


def _native_forward(
    x: jax.Array, weights: jax.Array, table: jax.Array, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _forward(x, weights, table, options=options)[0], (x, weights, table)


def _native_backward(options: _Options, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, weights, table = saved
    # Only the points of `interpolate` need this one, and XLA drops it otherwise.
    products = gather(x, table).astype(weights.dtype) * dy.astype(weights.dtype)[:, None]
    dweights = jnp.where(table >= 0, products.sum(2), 0)
    return _transposed(dy, weights, table, options=options)[0], dweights, None


_native = ffi.differentiable(_native_forward, _native_backward)
