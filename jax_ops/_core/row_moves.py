"""Gathering rows, and adding to rows, by a table whose entries may be absent.

An entry outside `[0, rows)` is absent. JAX's "fill" and "drop" modes do the same, but `checkify`
reports each such entry as a fault. It does not look inside a primitive, so these two are
primitives, and each is the other's transpose. `implementation` is that of `ffi.batched_with`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, Implementation
from jax_ops._core.xla_tricks import keep_whole


@dataclasses.dataclass(frozen=True)
class _Options(ffi.Options):
    rows: int  # That the table points into.


def module_of(*arrays: Any) -> Any:
    """NumPy while everything is on the host, so that a loader's worker starts no JAX backend."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def as_int32(table: AnyArray) -> AnyArray:
    """With -1 for a wider entry, which must not wrap round into a valid one."""
    if table.dtype == np.int32:
        return table
    narrow = table.astype(np.int32)
    return module_of(table).where(narrow.astype(table.dtype) == table, narrow, -1)


def is_present(table: AnyArray, rows: Any) -> Any:
    """Which entries name one of `rows` rows. That number may be symbolic, or beyond int32."""
    last = rows - 1 if jax.export.is_symbolic_dim(rows) else min(rows, 2**31) - 1
    return (table >= 0) & (table <= last)


def gather(
    x: AnyArray, table: AnyArray, *, fill: int = 0, implementation: Implementation = "auto"
) -> Any:
    """`x[table]`, with `fill` where an entry is absent. Its gradient drops those, even if NaN.

    NumPy arrays give a NumPy array.
    """
    xp = module_of(x, table)
    found: Any
    if xp is np:
        found = np.zeros((*table.shape, *x.shape[1:]), x.dtype)
        present = is_present(table, len(x))
        found[present] = x[table[present]]
    else:
        found = _move_rows(x, table, options=(_gather, x.shape[0], implementation))
    if fill == 0:
        return found
    present = is_present(table, x.shape[0])
    return xp.where(present.reshape(table.shape + (1,) * (x.ndim - 1)), found, fill)


def scatter_add(
    values: jax.Array, table: AnyArray, rows: int, *, implementation: Implementation = "auto"
) -> jax.Array:
    """For each of `rows` rows, the sum of the values whose entry names it."""
    return _move_rows(values, table, options=(_scatter, rows, implementation))


@ffi.jit_op(keeps_sharding_of="no axes")
def _move_rows(
    x: jax.Array, table: jax.Array, options: tuple[ffi.Kernel, int, Implementation]
) -> jax.Array:
    kernel, rows, implementation = options

    def whole(array: jax.Array) -> jax.Array:
        return keep_whole(array, range(array.ndim), beside=(x, table))

    source = ffi.batched_with(x, table, implementation=implementation)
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


_gather = ffi.Kernel(
    "gather_rows",
    twin=_plain_gather,
    results=lambda x, *rest: [(_gathered_shape(x, *rest), x.dtype)],
)
_scatter = ffi.Kernel(
    "scatter_rows",
    twin=_plain_scatter,
    results=lambda values, *rest: [(_scattered_shape(values, *rest), values.dtype)],
)
_gather.make_linear(transpose=_scatter)
_scatter.make_linear(transpose=_gather)
