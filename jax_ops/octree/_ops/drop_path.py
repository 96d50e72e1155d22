"""Stochastic depth for the clouds of a batch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, wide_dtype
from jax_ops._core.row_moves import gather
from jax_ops._ops.dropout.op import dropout
from jax_ops.octree._ops.features import Place, parse_features
from jax_ops.octree._tree.tree import Octree


def drop_path(
    key: ArrayLike,
    x: ArrayLike,
    octree: Octree,
    depth: int,
    rate: ArrayLike,
    *,
    nonempty: bool = False,
) -> jax.Array:
    """Sets all features of some clouds to zero, and divides the others' by `1 - rate`.

    Args:
        key: The clouds that stay are those of `dropout_mask(key, (octree.batch_size,), rate)`.
        x: `(octree.num_rows(depth, nonempty), C)`. Padding rows are ignored.
        octree: From `build_octree`.
        depth: The depth of `x`.
        rate: The probability of dropping a cloud.
        nonempty: Whether features have rows for the non-empty nodes only.

    Returns:
        An array like `x`, with zeros on padding.
    """
    x, place = parse_features(Checks("drop_path"), x, octree, depth, nonempty)
    ones = jnp.ones(octree.batch_size, wide_dtype(x.dtype))
    return _drop_path(x, dropout(key, ones, rate, implementation="xla"), octree, options=place)


@ffi.jit_op(keeps_sharding_of="all axes")
def _drop_path(x: jax.Array, factors: jax.Array, octree: Octree, place: Place) -> jax.Array:
    factor = gather(factors, octree.batch_id(*place))[:, None]
    return jnp.where(factor == 0, 0, x.astype(factor.dtype) * factor).astype(x.dtype)
