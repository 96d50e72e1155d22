"""Making octrees of different clouds one shape, and stacking or merging them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_ops._core.checks import Checks
from jax_ops._core.row_moves import module_of
from jax_ops.octree._tree.capacity import Capacity, most_nonempty_nodes
from jax_ops.octree._tree.tree import Octree, describe_shapes, freeze, join_octrees, parse_octree


def plan_capacity(octrees: Iterable[Octree], headroom: float = 1.25) -> Capacity:
    """A capacity for batches like these.

    Args:
        octrees: Samples, with one depth and full depth. They are read one at a time.
        headroom: Each depth gets this many times the most nodes that any sample has there.

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> jax_ops.octree.plan_capacity([tree], headroom=2).nonempty
        (1, 8, 4, 4)
    """
    check = Checks("plan_capacity")
    headroom = check.positive("headroom", headroom)
    if headroom < 1:
        check.refuse("headroom", "be at least 1", headroom)
    if not isinstance(octrees, Iterable):
        check.refuse("octrees", "be an iterable of Octree", type(octrees).__name__, TypeError)
    depths, batch_size, counts = set(), 0, []
    for octree in octrees:  # One at a time: a generator's octrees need not fit in memory together.
        parse_octree(check, "each of octrees", octree)
        depths.add((octree.depth, octree.full_depth))
        batch_size = max(batch_size, octree.batch_size)
        counts.append(most_nonempty_nodes(octree))
    if not counts:
        check.refuse("octrees", "hold at least one Octree", "none")
    if len(depths) > 1:
        check.refuse("octrees", "have one (depth, full_depth)", sorted(depths))
    ((depth, full_depth),) = depths
    nonempty: list[int] = []
    for level, most in enumerate(map(max, zip(*counts, strict=True))):
        nodes = 8 * nonempty[-1] if level else batch_size
        nonempty.append(nodes if level < full_depth else min(math.ceil(most * headroom), nodes))
    return Capacity(depth, full_depth, batch_size, tuple(nonempty))


def stack(octrees: Iterable[Octree]) -> Octree:
    """Joins octrees of one capacity along a new first axis, for `vmap` or `shard_map`.

    Args:
        octrees: Built with one capacity, and the same kinds of point data.
    """
    trees = _parse_alike(Checks("stack"), octrees, "one capacity and kind of point data")
    return freeze(jax.tree.map(lambda *leaves: module_of(*leaves).stack(leaves), *trees))


def merge(octrees: Iterable[Octree], *, capacity: Capacity | None = None) -> Octree:
    """One batch of the clouds of several octrees, in their order. Runs on the host.

    Args:
        octrees: With the same depths and kinds of point data. They may have any capacities,
            but the empty clouds that those have added stay in the batch.
        capacity: Pads the rows to fixed counts.

    Raises:
        CapacityError: If the batch does not fit `capacity`.

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3]], depth=3)
        >>> jax_ops.octree.merge([tree, tree]).batch_id(3, nonempty=True).tolist()
        [0, 1]
    """
    check = Checks("merge")
    shared = "depth", "full_depth", "the channels of normals", "the channels of features"
    trees = _parse_alike(check, octrees, "their depths and kind of point data", shared)
    return join_octrees(check, trees, capacity)


def _parse_alike(
    check: Checks, octrees: Any, what: str, shared: Sequence[str] | None = None
) -> list[Octree]:
    """Refuses octrees that differ in the `shared` entries of `describe_shapes`, or else in any."""
    if not isinstance(octrees, Iterable):
        check.refuse("octrees", "be an iterable of Octree", type(octrees).__name__, TypeError)
    trees = [parse_octree(check, "each of octrees", octree) for octree in octrees]
    if not trees:
        check.refuse("octrees", "hold at least one Octree", "none")
    first = describe_shapes(trees[0])
    for index, shapes in enumerate(map(describe_shapes, trees)):
        for name in (name for name in shared or first if shapes[name] != first[name]):
            expected = f"share {what}: the first has {first[name]} for {name}"
            check.refuse("octrees", expected, f"{shapes[name]} in octrees[{index}]")
    return trees
