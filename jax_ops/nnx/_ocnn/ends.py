"""What several networks do between their depths, and at their ends."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops.nnx._ocnn.parts import counted_rows
from jax_ops.octree import Octree, interpolate, max_pool
from jax_ops.octree._ops.features import parse_place
from jax_ops.octree._ops.search import is_query


def doubling_widths(check: Checks, stages: int, last: int) -> list[int]:
    """Each stage has half the channels of the next, down to 4."""
    stages = check.integer("stages", stages, 1)
    return [max(last // 2**later, 4) for later in reversed(range(stages))]


def check_pooling(network: Any, octree: Octree, depth: int, pools: int) -> None:
    """That a network can max-pool so many times from `depth`."""
    check = Checks(type(network).__name__)
    parse_place(check, octree, depth, network.nonempty, -pools)
    if network.nonempty and depth - pools < octree.full_depth:
        # There, nodes without points have rows too.
        expected = f"be at least stages + full_depth = {pools + octree.full_depth} with nonempty"
        check.refuse("depth", expected, depth)


def pool(layer: Any, x: jax.Array, octree: Octree, depth: int, return_indices: bool = False) -> Any:
    """`max_pool` with a layer's options, but 0 in place of -inf where a node has no child."""
    own = {"nonempty": layer.nonempty, "implementation": layer.implementation}
    y, indices = max_pool(x, octree, depth, return_indices=True, **own)
    if layer.nonempty:
        has_child = (jnp.reshape(octree.children(depth), (-1, 8)) >= 0).any(1)
        y = jnp.where(has_child[:, None], y, 0)
    return (y, indices) if return_indices else y


def scores(network: Any, x: jax.Array, mask: jax.Array) -> jax.Array:
    """Through the layers `hidden` and `head`, with zeros on padding."""
    return jnp.where(mask[:, None], network.head(network.hidden(x, mask, relu=True)), 0)


def label(
    network: Any, x: jax.Array, octree: Octree, depth: int, points: ArrayLike | None
) -> jax.Array:
    """A segmenter's scores for each point or, without points, each node."""
    if points is None:
        return scores(network, x, counted_rows(octree, depth, network.nonempty))
    queries = jnp.asarray(points)
    own = {"nonempty": network.nonempty, "implementation": network.implementation}
    x = interpolate(x, octree, depth, points=queries, method=network.interp, **own)
    return scores(network, x, is_query(queries, octree.batch_size))
