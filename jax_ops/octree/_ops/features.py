"""The argument checks that the functions of `(x, octree, depth)` share."""

from typing import Any, NamedTuple

from jax_ops._core.checks import AnyArray, Checks
from jax_ops.octree._tree.tree import (
    Octree,
    parse_octree,
    refuse_borrowed_cube,
    refuse_stack,
    require_rows,
)


class Place(NamedTuple):
    """Which rows of an octree some features belong to."""

    depth: int
    nonempty: bool


def parse_place(check: Checks, octree: Any, depth: Any, nonempty: Any, step: int = 0) -> Place:
    """`step` leads to the depth of the result."""
    refuse_stack(check, parse_octree(check, "octree", octree))
    depth = check.integer("depth", depth, max(-step, 0), octree.depth - max(step, 0))
    place = Place(depth, check.flag("nonempty", nonempty))
    check_depths(check, octree, place, depth + step)
    return place


def check_depths(check: Checks, octree: Octree, place: Place, result_depth: int) -> None:
    """Refuses rows that would give a wrong result, as far as that is known before tracing.

    A compiled program checks the non-empty rows again, where it reads their tables.
    """
    if place.nonempty:
        for depth in (place.depth, result_depth):
            require_rows(check, octree, depth, ())
    elif place.depth <= octree._borrowed:
        # Alone, a cloud's root would have no empty siblings.
        refuse_borrowed_cube(check, octree, f"nonempty=False at depth {place.depth}")


def check_rows(check: Checks, x: AnyArray, octree: Octree, place: Place, *rest: int | str) -> None:
    why = f"at depth {place.depth} with nonempty={place.nonempty}"
    check.shape("x", x, octree.num_rows(*place), *rest, why=why)


def parse_features(
    check: Checks, x: Any, octree: Any, depth: Any, nonempty: Any, step: int = 0
) -> tuple[AnyArray, Place]:
    x, place = check.floats("x", x), parse_place(check, octree, depth, nonempty, step)
    check_rows(check, x, octree, place, "C")
    return x, place
