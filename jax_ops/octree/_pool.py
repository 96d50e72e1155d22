"""Pooling and unpooling."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops import _ffi
from jax_ops._checks import Checks, wide_dtype
from jax_ops.octree import _sparse_conv
from jax_ops.octree._blend import average
from jax_ops.octree._features import Place, parse_features
from jax_ops.octree._rows import gather, nonempty_part
from jax_ops.octree._tree import Octree, parse_kernel


def max_pool(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    return_indices: bool = False,
    nonempty: bool = False,
    implementation: str = "auto",
) -> Any:
    """The maximum of each node's children, at `depth - 1`. The first of equals gets the gradient.

    With `return_indices`, also their int32 octants, with a row for each non-empty parent.
    """
    check = Checks("max_pool")
    x, place = parse_features(check, x, octree, depth, nonempty, -1)
    options = (
        place,
        check.flag("return_indices", return_indices),
        check.implementation(implementation),
    )
    return _max_pool(x, octree, options=options)


@_ffi.jit_op(lambda *_: 0)
def _max_pool(x: jax.Array, octree: Octree, options: tuple[Place, bool, str]) -> Any:
    place, return_indices, implementation = options
    y, octants = (_maxima if implementation == "xla" else _gathered_back)(x, octree, place)
    y = y if place.nonempty else gather(y, octree.children(place.depth - 1))
    return (y, octants) if return_indices else y


def _maxima(x: jax.Array, octree: Octree, place: Place) -> tuple[jax.Array, jax.Array]:
    if place.nonempty:
        children = octree.children(place.depth)
        x = jnp.where((children < 0)[:, None], -jnp.inf, gather(x, children))
    siblings = jnp.unstack(x.reshape(len(x) // 8, 8, x.shape[1]), axis=1)
    # Elementwise steps, which XLA vectorises, unlike argmax.
    best, index = siblings[0], jnp.zeros_like(siblings[0], jnp.int32)
    for octant, values in enumerate(siblings[1:], 1):
        better = ~(values <= best) & ~jnp.isnan(best)
        best, index = jnp.where(better, values, best), jnp.where(better, octant, index)
    real = octree.mask(place.depth - 1, True)[:, None]
    return jnp.where(real, best, 0), jnp.where(real, index, 0)


def _maxima_forward(x: jax.Array, octree: Octree, place: Place) -> tuple[Any, Any]:
    y, octants = _maxima(x, octree, place)
    return (y, octants), (octants, _rows_among_all(octree, place))


def _maxima_backward(place: Place, saved: Any, cotangents: Any) -> tuple[jax.Array, None]:
    """A gather, where JAX's own rule would be a scatter."""
    return _to_octants(cotangents[0], *saved), None


_gathered_back = _ffi.differentiable(_maxima_forward, _maxima_backward)


def _rows_among_all(octree: Octree, place: Place) -> Any:
    """For each feature row, 8 times its parent's rank plus its octant; -1 on padding."""
    if place.nonempty:
        return octree._levels[place.depth].nonempty_rows
    real = octree.mask(place.depth)
    return jnp.where(real, jnp.arange(len(real), dtype=jnp.int32), -1)


def _to_octants(parents: jax.Array, octants: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(
        gather(octants, rows >> 3) == (rows & 7)[:, None], gather(parents, rows >> 3), 0
    )


def max_unpool(
    x: ArrayLike, octree: Octree, depth: int, *, indices: ArrayLike, nonempty: bool = False
) -> jax.Array:
    """Puts each value at its octant of `depth + 1`, and zeros at the others.

    `indices` are those that `max_pool` gave for `depth + 1`. One outside 0 to 7 places nothing.
    """
    check = Checks("max_unpool")
    x, place = parse_features(check, x, octree, depth, nonempty, 1)
    indices = check.array("indices", indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        check.refuse("indices", "have an integer dtype", indices.dtype, TypeError)
    why = f"for the non-empty nodes of depth {depth}"
    check.shape("indices", indices, octree.num_rows(depth, True), x.shape[1], why=why)
    return _max_unpool(x, _sparse_conv.as_int32(indices), octree, options=place)


@_ffi.jit_op(lambda *_: 0)
def _max_unpool(x: jax.Array, indices: jax.Array, octree: Octree, place: Place) -> jax.Array:
    parents = x if place.nonempty else nonempty_part(x, octree, options=place.depth)
    return _to_octants(
        parents, indices, _rows_among_all(octree, Place(place.depth + 1, place.nonempty))
    )


def avg_pool(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    kernel_size: int | Sequence[int] = 2,
    stride: int = 2,
    nonempty: bool = False,
    implementation: str = "auto",
) -> jax.Array:
    """The mean of the neighbours that exist. Stride 2 gives a row for each non-empty parent."""
    check = Checks("avg_pool")
    kernel = parse_kernel(check, kernel_size, stride)
    x, place = parse_features(check, x, octree, depth, nonempty, 1 - kernel[1])
    return _avg_pool(x, octree, options=(place, kernel, check.implementation(implementation)))


@_ffi.jit_op(lambda *_: 0)
def _avg_pool(x: jax.Array, octree: Octree, options: tuple[Place, Any, str]) -> jax.Array:
    (depth, nonempty), (extents, stride), implementation = options
    return average(x, 1, octree.neighbors(depth, extents, stride, nonempty), 1e-8, implementation)


def global_pool(x: ArrayLike, octree: Octree, depth: int, *, nonempty: bool = False) -> jax.Array:
    """`(B, C)`: the mean of each cloud's real rows, or 0 if it has none."""
    x, place = parse_features(Checks("global_pool"), x, octree, depth, nonempty)
    return _global_pool(x, octree, options=place)


@_ffi.jit_op(lambda *_: 0)
def _global_pool(x: jax.Array, octree: Octree, place: Place) -> jax.Array:
    ids = jnp.asarray(octree.batch_id(*place))
    return cloud_means(x.astype(wide_dtype(x.dtype)), ids, octree.batch_size).astype(x.dtype)


def cloud_means(x: jax.Array, ids: jax.Array, clouds: int) -> jax.Array:
    """`ids` ascend, but for -1 on padding."""
    # First within runs of rows, since one long float32 sum would lose digits.
    runs = jnp.where(ids < 0, -1, ids + jnp.arange(len(ids), dtype=ids.dtype) // 256)
    count = clouds + len(ids) // 256
    owners = jax.ops.segment_max(ids, runs, count)
    total = functools.partial(jax.ops.segment_sum, segment_ids=owners, num_segments=clouds)
    rows = jax.ops.segment_sum(jnp.ones_like(ids), ids, clouds)
    return (
        total(jax.ops.segment_sum(x, runs, count)) / jnp.maximum(rows, 1).astype(x.dtype)[:, None]
    )
