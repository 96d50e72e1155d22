"""Fixed row counts, so that octrees of different clouds have one shape."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._checks import Checks, is_sequence
from jax_ops.octree._tree import Octree, describe_shapes, freeze, module_of, parse_octree

MAX_DEPTH = 16
MAX_BATCH_SIZE = 32768
MAX_ROWS = 2**31 - 1


class CapacityError(ValueError):
    """A batch has more nodes or clouds than its capacity allows."""


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The shapes of a padded octree.

    `nonempty` holds the rows of non-empty nodes at each depth from 0 to `depth`. Above the full
    depth every node counts as non-empty, so those entries are `batch_size * 8**d`.
    """

    depth: int
    full_depth: int
    batch_size: int
    nonempty: tuple[int, ...]

    def __post_init__(self) -> None:
        check = Checks("Capacity")
        depth, full_depth = parse_depths(check, self.depth, self.full_depth)
        batch_size = check.integer("batch_size", self.batch_size, 0, MAX_BATCH_SIZE)
        if not is_sequence(self.nonempty) or len(self.nonempty) != depth + 1:
            check.refuse("nonempty", f"have depth + 1 = {depth + 1} entries", repr(self.nonempty))
        nonempty = tuple(check.integer("nonempty", rows, 0) for rows in self.nonempty)
        for level, rows in enumerate(nonempty[:full_depth]):
            if rows != batch_size * 8**level:
                expected = f"be {batch_size * 8**level}, since that depth is full"
                check.refuse(f"nonempty[{level}]", expected, rows)
        check_row_limit(check, all_rows(full_depth, batch_size, nonempty), nonempty)
        vars(self).update(
            depth=depth, full_depth=full_depth, batch_size=batch_size, nonempty=nonempty
        )

    def fits(self, octree: Octree) -> bool:
        """Whether the clouds of `octree` could be built with this capacity."""
        octree = parse_octree(Checks("Capacity.fits"), "octree", octree)
        return (
            (octree.depth, octree.full_depth) == (self.depth, self.full_depth)
            and octree.batch_size <= self.batch_size
            and all(map(int.__le__, _nonempty_nodes(octree), self.nonempty))
        )


def plan_capacity(octrees: Iterable[Octree], headroom: float = 1.25) -> Capacity:
    """A capacity for batches like these: at each depth, `headroom` times the most that any has."""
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
        counts.append(_nonempty_nodes(octree))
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
    """Joins octrees of one capacity along a new first axis, for `vmap` or `shard_map`."""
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


def parse_depths(check: Checks, depth: Any, full_depth: Any) -> tuple[int, int]:
    depth = check.integer("depth", depth, 1, MAX_DEPTH)
    full_depth = check.integer("full_depth", full_depth, 0)
    if full_depth > depth:
        check.refuse("full_depth", f"be at most depth = {depth}", full_depth)
    return depth, full_depth


def all_rows(full_depth: int, batch_size: int, nonempty: Sequence[int]) -> list[int]:
    """The rows of all nodes at each depth."""
    return [
        batch_size * 8**level if level <= full_depth else 8 * nonempty[level - 1]
        for level in range(len(nonempty))
    ]


def check_row_limit(check: Checks, *row_counts: Sequence[int]) -> None:
    for level, rows in enumerate(map(max, zip(*row_counts, strict=True))):
        if rows > MAX_ROWS:
            check.refuse(f"depth {level}", "have fewer than 2^31 nodes", rows)


def _nonempty_nodes(octree: Octree) -> list[int]:
    return [int(np.max(octree.num_nodes(level, True))) for level in range(octree.depth + 1)]
