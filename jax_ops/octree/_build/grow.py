"""Octrees that grow on the device, at the fixed shapes of a capacity."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, ArrayOrList, Checks
from jax_ops._core.refusal import refuse_if
from jax_ops._core.row_moves import gather, scatter_add
from jax_ops.octree._tree import tables
from jax_ops.octree._tree.capacity import Capacity, CapacityError, all_rows, parse_capacity
from jax_ops.octree._tree.levels import Leaves, Level
from jax_ops.octree._tree.tree import Octree, is_light, parse_octree, refuse_stack

Overflow = Literal["error", "drop"]


def full_octree(capacity: Capacity) -> Octree:
    """The tree that a decoder starts from: every cell down to the full depth, and padding below.

    Its nodes all count as non-empty until they are split. See `split`.

    Args:
        capacity: The shapes of the tree, and of all that `split` grows from it.
    """
    capacity = parse_capacity(Checks("full_octree"), capacity)
    cells, room = capacity.batch_size * 8**capacity.depth, capacity.nonempty[-1]
    if capacity.depth == capacity.full_depth and room < cells:
        # With no depth below, the tree is finished, and its nodes need their rows.
        raise CapacityError(
            f"full_octree: depth {capacity.depth} needs {cells} non-empty rows, "
            f"but the capacity is {room}"
        )
    return full_octree_of(np.ones(capacity.batch_size, bool), options=capacity)


@ffi.jit_op(keeps_sharding_of="no axes")
def full_octree_of(has_points: jax.Array, capacity: Capacity) -> Octree:
    """`full_octree`, where only these clouds have non-empty nodes at the full depth."""
    marks = jnp.repeat(has_points, 8**capacity.full_depth)
    *levels, newest = full_levels(capacity, marks)
    levels.append(_with_every_rank(newest, marks))
    rows = all_rows(capacity.full_depth, capacity.batch_size, capacity.nonempty)
    levels += map(_padding, rows[len(levels) :], capacity.nonempty[len(levels) :])
    offsets = jnp.zeros((capacity.nonempty[-1], 3), np.float32)
    tree = assemble(capacity, levels, Leaves(offsets, None, None))
    return dataclasses.replace(tree, _growing=capacity.full_depth < capacity.depth)


def split(
    octree: Octree, depth: int, scores: ArrayOrList, *, overflow: Overflow = "error"
) -> tuple[Octree, jax.Array]:
    """Chooses the non-empty nodes of one depth and, if the tree is deeper, gives them children.

    The children all count as non-empty until they are split in turn. If they outnumber the
    capacity's non-empty rows, then `nonempty=True` is an error at their depth until then. All finer
    depths become padding, and the input features of the leaves become 0.

    Args:
        octree: From `full_octree` or an earlier `split`, or any other one.
        depth: From the full depth to the octree's.
        scores: `(octree.num_rows(depth),)`. A real row is chosen if its score is True or above 0.
        overflow: What happens if the capacity has no room for all chosen rows: an "error", or
            "drop" to keep those with the highest scores, and the first of equals.

    Returns:
        An octree of the same shapes, and the int32 number of chosen rows that were dropped.

    Raises:
        CapacityError: If the chosen rows do not fit. A compiled program raises JAX's runtime error.

    Examples:
        >>> tree = jax_ops.octree.full_octree(jax_ops.octree.Capacity(2, 1, 1, (1, 2, 16)))
        >>> tree, dropped = jax_ops.octree.split(tree, 1, [0, 3, 0, 0, 1, 0, 0, 2], overflow="drop")
        >>> tree.coords(1, nonempty=True).tolist(), int(tree.num_nodes(2)), int(dropped)
        ([[0, 0, 1], [1, 1, 1]], 16, 1)
    """
    return split_for(Checks("split"), octree, depth, scores, overflow)


def split_for(
    check: Checks, octree: Any, depth: Any, scores: Any, overflow: Any
) -> tuple[Octree, jax.Array]:
    """`split`, with errors in the name of its caller."""
    refuse_stack(check, parse_octree(check, "octree", octree))
    depth = check.integer("depth", depth, octree.full_depth, octree.depth)
    scores = check.array("scores", scores)
    scores = scores if scores.dtype == bool else check.reals("scores", scores)
    check.shape("scores", scores, octree.num_rows(depth), why=f"for all nodes of depth {depth}")
    overflow = parse_overflow(check, overflow)
    options = depth, overflow
    marks, dropped, overfull = _choose(jax.lax.stop_gradient(scores), octree, options=options)
    if overflow == "error":
        faults = {
            overflow_message(check, level, octree.num_rows(level, True)): flag
            for level, flag in overfull.items()
        }
        marks, dropped = refuse_if(faults, (marks, dropped), CapacityError)
    return _split(marks, octree, options=depth), dropped


def parse_overflow(check: Checks, overflow: Any) -> Overflow:
    return check.choice("overflow", overflow, get_args(Overflow))


def overflow_message(check: Checks, depth: int, room: int) -> str:
    return (
        f"{check.op}: depth {depth} needs more non-empty rows than the capacity's {room}. "
        'Plan a larger capacity, or give overflow="drop" to leave out what does not fit'
    )


@ffi.jit_op(keeps_sharding_of="no axes")
def _choose(
    scores: jax.Array, octree: Octree, options: tuple[int, Overflow]
) -> tuple[jax.Array, jax.Array, dict[int, AnyArray]]:
    """The rows to keep, how many others were chosen, and which depths have too many."""
    depth, overflow = options
    marks = jnp.asarray(octree.mask(depth)) & (scores > np.zeros((), scores.dtype))
    # A coarser depth that was never split keeps all its nodes, so those need rows too.
    needed = {level: octree.num_nodes(level, True) for level in range(octree.full_depth, depth)}
    needed[depth] = marks.sum(dtype=np.int32)
    excess = {level: count - octree.num_rows(level, True) for level, count in needed.items()}
    room = octree.num_rows(depth, True)
    if overflow == "drop" and scores.dtype != bool and room < len(scores):
        order = jnp.argsort(jnp.where(marks, scores, 0), descending=True, stable=True)
        marks &= scatter_add(jnp.ones(room, np.int32), order[:room], len(scores)) > 0
    dropped = jnp.maximum(jnp.stack(list(excess.values())), 0).sum(dtype=np.int32)
    return marks, dropped, {level: count > 0 for level, count in excess.items()}


@ffi.jit_op(keeps_sharding_of="no axes")
def _split(marks: jax.Array, octree: Octree, depth: int) -> Octree:
    old, room = octree._levels, octree.num_rows(depth, True)
    levels = [
        own._replace(children=jnp.where(own.children < len(own.nonempty_rows), own.children, -1))
        for own in old[:depth]
    ]
    levels.append(mark(old[depth].cells, octree.neighbors(depth), marks, room))
    if depth < octree.depth:
        newest = grow(levels[-1], octree.num_rows(depth + 1, True))
        levels.append(_with_every_rank(newest, newest.cells[:, 3] >= 0))
    levels += (_padding(len(own.children), len(own.nonempty_rows)) for own in old[len(levels) :])
    grown = assemble(octree, levels, jax.tree.map(jnp.zeros_like, octree._leaves))
    grown = dataclasses.replace(grown, _growing=depth < octree.depth, _borrowed=octree._borrowed)
    return grown.lighten() if is_light(octree) else grown


def _with_every_rank(level: Level, marks: jax.Array) -> Level:
    """Nodes that are not split yet are all non-empty, even those beyond the non-empty rows."""
    return level._replace(children=ranks(marks, len(marks)))


def ranks(marks: jax.Array, room: Any) -> jax.Array:
    """Each marked row's number among the marked ones; -1 for the others, and beyond `room`."""
    numbers = jnp.cumsum(marks, dtype=np.int32) - 1
    return jnp.where(marks & (numbers < room), numbers, -1)


def mark(cells: jax.Array, neighbors: Any, marks: jax.Array, room: int) -> Level:
    """The level of these nodes, of which the first `room` marked ones are non-empty."""
    children = ranks(marks, room)
    rows = scatter_add(jnp.arange(1, len(marks) + 1, dtype=np.int32), children, room) - 1
    around = gather(children, gather(neighbors, rows, fill=-1), fill=-1)
    return Level(cells, children, neighbors, rows, around)


def grow(parents: Level, room: int, marks: jax.Array | None = None) -> Level:
    """The children of a level's non-empty nodes. By default they are all marked."""
    above = gather(parents.cells, parents.nonempty_rows, fill=-1)[:, None]
    steps = np.pad(tables.OCTANTS, ((0, 0), (0, 1)))[None]
    doubled = above * np.array([[[2, 2, 2, 1]]], np.int32)  # The last column is the cloud.
    cells = jnp.where(above < 0, -1, doubled + steps).reshape(-1, 4)
    neighbors = tables.of_children(parents.nonempty_neighbors, tables.CUBE)
    return mark(cells, neighbors, cells[:, 3] >= 0 if marks is None else marks, room)


def full_levels(capacity: Capacity, marks: jax.Array) -> list[Level]:
    """Down to the full depth, whose nodes have these marks."""
    clouds = jnp.arange(capacity.batch_size, dtype=np.int32)
    own_marks = [*[None] * capacity.full_depth, marks]
    cells = jnp.pad(clouds[:, None], ((0, 0), (3, 0)))
    neighbors = tables.of_roots(clouds, tables.CUBE)
    roots = clouds >= 0 if own_marks[0] is None else own_marks[0]
    levels = [mark(cells, neighbors, roots, capacity.nonempty[0])]
    for room, own in zip(capacity.nonempty[1:], own_marks[1:], strict=False):
        levels.append(grow(levels[-1], room, own))
    return levels


def _padding(rows: int, nonempty: int) -> Level:
    return Level(*(jnp.full(shape, -1, np.int32) for shape in Level.shapes(rows, nonempty)))


def assemble(like: Capacity | Octree, levels: Sequence[Level], leaves: Leaves) -> Octree:
    real = [(level.cells[:, 3] >= 0, level.children >= 0) for level in levels]
    counts = jnp.array([[rows.sum(dtype=np.int32) for rows in pair] for pair in real])
    return Octree(like.depth, like.full_depth, like.batch_size, counts, tuple(levels), leaves)
