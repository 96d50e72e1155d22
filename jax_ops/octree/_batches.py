"""Making octrees of different clouds one shape, and stacking them."""

import math
from collections.abc import Iterable

import jax

from jax_ops._checks import Checks
from jax_ops._row_moves import module_of
from jax_ops.octree._capacity import Capacity, most_nonempty_nodes
from jax_ops.octree._tree import Octree, describe_shapes, freeze, parse_octree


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
    check = Checks("stack")
    if not isinstance(octrees, Iterable):
        check.refuse("octrees", "be an iterable of Octree", type(octrees).__name__, TypeError)
    trees = [parse_octree(check, "each of octrees", octree) for octree in octrees]
    if not trees:
        check.refuse("octrees", "hold at least one Octree", "none")
    first = describe_shapes(trees[0])
    for index, shapes in enumerate(map(describe_shapes, trees)):
        for name in (name for name in first if shapes[name] != first[name]):
            expected = f"share one capacity and kind of point data: the first has {first[name]} for"
            check.refuse("octrees", f"{expected} {name}", f"{shapes[name]} in octrees[{index}]")
    return freeze(jax.tree.map(lambda *leaves: module_of(*leaves).stack(leaves), *trees))
