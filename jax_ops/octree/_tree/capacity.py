"""Fixed row counts, so that octrees of different clouds have one shape."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_ops._core.checks import Checks, is_sequence

if TYPE_CHECKING:
    from jax_ops.octree._tree.tree import Octree

MAX_DEPTH = 16
MAX_BATCH_SIZE = 32768
MAX_ROWS = 2**31 - 1


class CapacityError(ValueError):
    """A batch has more nodes or clouds than its capacity allows."""


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The shapes of a padded octree. `plan_capacity` makes one from samples.

    Attributes:
        depth: The finest depth.
        full_depth: Down to this depth, every cell has a node.
        batch_size: The number of clouds.
        nonempty: The rows of non-empty nodes at each depth from 0 to `depth`. Above the full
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

    def __setstate__(self, state: Any) -> None:
        try:
            fields = vars(Capacity(**state))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Capacity: this pickle is damaged ({error})") from None
        vars(self).update(fields)

    def fits(self, octree: "Octree") -> bool:
        """Whether the clouds of an octree could be built with this capacity.

        Args:
            octree: One octree, or a stack of them.
        """
        if not hasattr(octree, "num_nodes"):
            Checks("Capacity.fits").refuse(
                "octree", "be an Octree", type(octree).__name__, TypeError
            )
        if (octree.depth, octree.full_depth) != (self.depth, self.full_depth):
            return False
        pairs = zip(most_nonempty_nodes(octree), self.nonempty, strict=True)
        return octree.batch_size <= self.batch_size and all(need <= room for need, room in pairs)


def parse_capacity(check: Checks, capacity: Any) -> Capacity:
    if not isinstance(capacity, Capacity):
        check.refuse("capacity", "be a Capacity", type(capacity).__name__, TypeError)
    return capacity


def parse_batch_size(
    check: Checks, batch_size: Any, implied: int, capacity: Any, depth: int, full_depth: int
) -> int:
    """The number of clouds in a tree, where the points themselves name `implied` of them."""
    given = max(implied, 1) if batch_size is None else batch_size
    size = check.integer("batch_size", given, 0, MAX_BATCH_SIZE)
    if size < implied:
        check.refuse("batch_size", f"be at least {implied}, to hold every cloud", size)
    if capacity is None:
        return size
    capacity = parse_capacity(check, capacity)
    if (capacity.depth, capacity.full_depth) != (depth, full_depth):
        expected = f"have depth {depth} and full_depth {full_depth}"
        check.refuse("capacity", expected, f"{capacity.depth} and {capacity.full_depth}")
    if size > capacity.batch_size:
        raise CapacityError(
            f"{check.op}: depth 0 needs {size} clouds, but the capacity is {capacity.batch_size}"
        )
    if batch_size is not None and size != capacity.batch_size:
        check.refuse("batch_size", f"be the capacity's, {capacity.batch_size}", size)
    return capacity.batch_size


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


def most_nonempty_nodes(octree: "Octree") -> list[int]:
    """At each depth, the most that any member of a stack has."""
    return [int(np.max(octree.num_nodes(level, True))) for level in range(octree.depth + 1)]
