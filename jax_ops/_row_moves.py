"""Gathering rows, and adding to rows, by a table whose entries may be absent.

An entry outside `[0, rows)` is absent. JAX's "fill" and "drop" modes do the same, but `checkify`
reports each such entry as a fault. It does not look inside a primitive, so these two are
primitives, and each is the other's transpose. `implementation` is that of `_ffi.batched_with`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops import _ffi


@dataclasses.dataclass(frozen=True)
class _Options(_ffi.Options):
    rows: int  # That the table points into.


def gather(x: jax.Array, table: Any, implementation: str = "auto") -> jax.Array:
    """`x[table]`, with zeros where an entry is absent. Its gradient drops those, even if NaN."""
    return _move(_gather, x, table, x.shape[0], implementation)


def scatter_add(
    values: jax.Array, table: Any, rows: int, implementation: str = "auto"
) -> jax.Array:
    """For each of `rows` rows, the sum of the values whose entry names it."""
    return _move(_scatter, values, table, rows, implementation)


def _move(kernel: _ffi.Kernel, x: Any, table: Any, rows: int, implementation: str) -> jax.Array:
    def whole(array: jax.Array) -> jax.Array:
        """XLA miscompiles some gathers and scatters that are sharded within a member."""
        return _ffi.keep_whole(array, range(array.ndim), beside=(x, table))

    source = _ffi.batched_with(x, table, implementation=implementation)
    return whole(kernel(whole(source), whole(table), options=_Options("xla", rows))[0])


def _gathered_shape(x: Any, table: Any, options: _Options) -> tuple[int, ...]:
    return *table.shape, *x.shape[1:]


def _scattered_shape(values: Any, table: Any, options: _Options) -> tuple[int, ...]:
    return options.rows, *values.shape[table.ndim :]


def _plain_gather(x: jax.Array, table: jax.Array, options: _Options) -> tuple[jax.Array]:
    if options.rows == 0:
        return (jnp.zeros_like(x, shape=_gathered_shape(x, table, options)),)
    return (x.at[table].get(mode="fill", fill_value=0, wrap_negative_indices=False),)


def _plain_scatter(values: jax.Array, table: jax.Array, options: _Options) -> tuple[jax.Array]:
    sums = jnp.zeros_like(values, shape=_scattered_shape(values, table, options))
    if options.rows == 0:
        return (sums,)
    return (sums.at[table].add(values, mode="drop", wrap_negative_indices=False),)


_gather = _ffi.Kernel(
    "gather_rows",
    twin=_plain_gather,
    results=lambda x, *rest: [(_gathered_shape(x, *rest), x.dtype)],
)
_scatter = _ffi.Kernel(
    "scatter_rows",
    twin=_plain_scatter,
    results=lambda values, *rest: [(_scattered_shape(values, *rest), values.dtype)],
)
_gather.make_linear(transpose=_scatter)
_scatter.make_linear(transpose=_gather)
