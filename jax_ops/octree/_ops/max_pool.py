"""Max pooling, and the unpooling that undoes it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.row_moves import as_int32, gather
from jax_ops.octree._ops.features import Place, parse_features
from jax_ops.octree._ops.rows import nonempty_part
from jax_ops.octree._tree.tree import Octree, nonempty_ranks, nonempty_rows


def max_pool(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    return_indices: bool = False,
    nonempty: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """The maximum of each node's children. The first of equals gets the gradient.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        return_indices: Whether to give the chosen children too, for `max_unpool`.
        nonempty: Whether features have rows for the non-empty nodes only.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows, C)` at `depth - 1`. With `return_indices`, also the int32 octants, with a row
        for each non-empty parent.
    """
    check = Checks("max_pool")
    x, place = parse_features(check, x, octree, depth, nonempty, -1)
    options = (
        place,
        check.flag("return_indices", return_indices),
        check.implementation(implementation),
    )
    return _max_pool(x, octree, options=options)


@ffi.jit_op(keeps_sharding_of="no axes")
def _max_pool(x: jax.Array, octree: Octree, options: tuple[Place, bool, Implementation]) -> Any:
    place, return_indices, implementation = options
    rows, real = _rows_among_all(octree, place), octree.mask(place.depth - 1, True)
    table = (nonempty_ranks(octree, place.depth) if place.nonempty else rows).reshape(-1, 8)
    if implementation == "xla":
        y, octants = _plain(x, table, real, ffi.Options(implementation))
    else:
        y, octants = _native(x, table, real, rows, ffi.Options(implementation))
    y = y if place.nonempty else gather(y, octree.children(place.depth - 1))
    return (y, octants) if return_indices else y


def _plain(
    x: jax.Array, table: Any, real: Any, options: ffi.Options
) -> tuple[jax.Array, jax.Array]:
    """`table` has each parent's children, as rows of `x` or -1."""
    children = jnp.unstack(gather(x, table, implementation="xla"), axis=1)
    best = jnp.full_like(children[0], -jnp.inf)
    index = jnp.full_like(children[0], -1, jnp.int32)
    # Elementwise steps, which XLA vectorises, unlike argmax.
    for octant, values in enumerate(children):
        beats = ~(values <= best) & ~jnp.isnan(best)
        # The first child that exists is taken even if it is -inf.
        better = (table[:, octant, None] >= 0) & (beats | (index < 0))
        best, index = jnp.where(better, values, best), jnp.where(better, octant, index)
    return jnp.where(real[:, None], best, 0), jnp.where(real[:, None], jnp.maximum(index, 0), 0)


def _pooled_types(x: Any, table: Any, *_: Any) -> list[tuple[tuple[int, int], Any]]:
    shape = table.shape[0], x.shape[1]
    return [(shape, x.dtype), (shape, jnp.dtype(jnp.int32))]


_kernel = ffi.Kernel("max_pool", twin=_plain, results=_pooled_types)


def _native_forward(
    x: jax.Array, table: jax.Array, real: jax.Array, rows: jax.Array, options: ffi.Options
) -> tuple[Any, Any]:
    y, octants = _kernel(x, table, real, options=options)
    return (y, octants), (octants, rows)


def _native_backward(options: ffi.Options, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """A gather, where JAX's own rule would be a scatter."""
    return _to_octants(cotangents[0], *saved), None, None, None


_native = ffi.differentiable(_native_forward, _native_backward)


def _rows_among_all(octree: Octree, place: Place) -> Any:
    """For each feature row, 8 times its parent's rank plus its octant; -1 on padding."""
    if place.nonempty:
        return nonempty_rows(octree, place.depth)
    real = octree.mask(place.depth)
    return jnp.where(real, jnp.arange(real.shape[0], dtype=jnp.int32), -1)


def _to_octants(parents: jax.Array, octants: jax.Array, rows: jax.Array) -> jax.Array:
    """Gives each parent's value to the child at its octant, and zeros to the others."""
    parent, own_octant = jnp.divmod(rows, 8)
    is_chosen = gather(octants, parent) == own_octant[:, None]
    return jnp.where(is_chosen, gather(parents, parent), 0)


def max_unpool(
    x: ArrayLike, octree: Octree, depth: int, *, indices: ArrayLike, nonempty: bool = False
) -> jax.Array:
    """Puts each value at its octant of `depth + 1`, and zeros at the others.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        indices: What `max_pool` gave for `depth + 1`. One outside 0 to 7 places nothing.
        nonempty: Whether features have rows for the non-empty nodes only.

    Returns:
        `(rows, C)` at `depth + 1`.
    """
    check = Checks("max_unpool")
    x, place = parse_features(check, x, octree, depth, nonempty, 1)
    indices = check.array("indices", indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        check.refuse("indices", "have an integer dtype", indices.dtype, TypeError)
    why = f"for the non-empty nodes of depth {depth}"
    check.shape("indices", indices, octree.num_rows(depth, True), x.shape[1], why=why)
    return _max_unpool(x, as_int32(indices), octree, options=place)


@ffi.jit_op(keeps_sharding_of="no axes")
def _max_unpool(x: jax.Array, indices: jax.Array, octree: Octree, place: Place) -> jax.Array:
    x = ffi.batched_with(x, indices)
    parents = x if place.nonempty else nonempty_part(x, octree, options=place.depth)
    return _to_octants(
        parents, indices, _rows_among_all(octree, Place(place.depth + 1, place.nonempty))
    )
