"""Average pooling, over neighbours and over whole clouds."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, Implementation, wide_dtype
from jax_ops._core.row_moves import scatter_add
from jax_ops.octree._ops.blend import average
from jax_ops.octree._ops.features import Place, parse_features
from jax_ops.octree._tree.tables import parse_kernel
from jax_ops.octree._tree.tree import Octree


def avg_pool(
    x: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    kernel_size: int | Sequence[int] = 2,
    stride: int = 2,
    nonempty: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The mean of the neighbours that exist.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a row for each non-empty node of `depth - 1`.
        nonempty: Whether features have rows for the non-empty nodes only.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows, C)`.
    """
    check = Checks("avg_pool")
    kernel = parse_kernel(check, kernel_size, stride)
    x, place = parse_features(check, x, octree, depth, nonempty, 1 - kernel[1])
    return _avg_pool(x, octree, options=(place, kernel, check.implementation(implementation)))


@ffi.jit_op(keeps_sharding_of="no axes")
def _avg_pool(
    x: jax.Array, octree: Octree, options: tuple[Place, Any, Implementation]
) -> jax.Array:
    (depth, nonempty), (extents, stride), implementation = options
    return average(x, 1, octree.neighbors(depth, extents, stride, nonempty), 1e-8, implementation)


def global_pool(x: ArrayLike, octree: Octree, depth: int, *, nonempty: bool = False) -> jax.Array:
    """The mean of each cloud's real rows, or 0 if it has none.

    Args:
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        nonempty: Whether features have rows for the non-empty nodes only.

    Returns:
        `(octree.batch_size, C)`.
    """
    x, place = parse_features(Checks("global_pool"), x, octree, depth, nonempty)
    return _global_pool(x, octree, options=place)


@ffi.jit_op(keeps_sharding_of="no axes")
def _global_pool(x: jax.Array, octree: Octree, place: Place) -> jax.Array:
    ids = jnp.asarray(octree.batch_id(*place))
    return cloud_means(x.astype(wide_dtype(x.dtype)), ids, octree.batch_size).astype(x.dtype)


def cloud_means(x: jax.Array, ids: jax.Array, clouds: int) -> jax.Array:
    """`ids` ascend, but for -1 on padding."""
    # First within runs of rows, since one long float32 sum would lose digits.
    runs = jnp.where(ids < 0, -1, ids + jnp.arange(ids.shape[0], dtype=ids.dtype) // 256)
    count = clouds + ids.shape[0] // 256 + 1
    # Padding is counted with the first run, where its -1 changes nothing.
    owners = jax.ops.segment_max(ids, jnp.maximum(runs, 0), count)
    totals = scatter_add(scatter_add(x, runs, count), owners, clouds)
    rows = scatter_add(jnp.ones_like(ids), ids, clouds)
    return totals / jnp.maximum(rows, 1).astype(x.dtype)[:, None]
