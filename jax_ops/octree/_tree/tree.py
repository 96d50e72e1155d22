"""The octree as an immutable pytree, and the tables that derive from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jax_ops._core.checks import AnyArray, Checks
from jax_ops._core.refusal import refuse_if
from jax_ops._core.row_moves import gather, module_of
from jax_ops._core.unpromised import Tracer
from jax_ops._stored.octrees import all_static_fields, read_static_fields, write_static_fields
from jax_ops.octree._tree import joining, tables
from jax_ops.octree._tree.capacity import Capacity, CapacityError, parse_batch_size
from jax_ops.octree._tree.levels import Arrays, Leaves, Level
from jax_ops.octree._tree.points import refuse_tracer
from jax_ops.octree._tree.state import read_state

_BATCH_BIT = 48
Guarded = TypeVar("Guarded")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Octree:
    """A batch of point clouds as an octree. `build_octree` makes one.

    Features at a depth have a row for every node there or, with `nonempty`, for every node that
    contains points. Real rows come first, and any padding after them. As built, the leaves of this
    pytree are NumPy arrays and so are the methods' results; under `jit` they are JAX's.

    Attributes:
        depth: The finest depth.
        full_depth: Down to this depth, every cell has a node.
        batch_size: The number of clouds.
    """

    depth: int
    full_depth: int
    batch_size: int
    _counts: Any  # (depth + 1, 2): the real nodes, all and non-empty.
    _levels: tuple[Level, ...]
    _leaves: Leaves
    # Whether `split` has yet to reach the finest depth. The newest nodes of such a tree all count
    # as non-empty, and may outnumber their rows. It is static, so only they pay for checks.
    _growing: bool = False
    # How many depths the smallest cloud has only because `build_from_voxels` saw a larger one.
    _borrowed: int = 0

    def num_rows(self, depth: int, nonempty: bool = False) -> int:
        """The static number of feature rows, padding included.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        level, nonempty = self._level("num_rows", depth, nonempty)
        return (level.nonempty_rows if nonempty else level.children).shape[-1]

    def num_nodes(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The number of real nodes, as an int32 array.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        _, nonempty = self._level("num_nodes", depth, nonempty)
        return self._counts[..., depth, int(nonempty)]

    def children(self, depth: int) -> AnyArray:
        """Each node's rank among the non-empty ones, or -1. Rank r owns rows 8r to 8r + 7 below.

        Args:
            depth: From 0 to the octree's.
        """
        return self._level("children", depth)[0].children

    def batch_id(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The cloud of each row; -1 on padding.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        return self._cells("batch_id", depth, nonempty)[..., 3]

    def coords(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The x, y, z cell of each row; -1 on padding.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        return self._cells("coords", depth, nonempty)[..., :3]

    def mask(self, depth: int, nonempty: bool = False) -> AnyArray:
        """True on real rows.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        level, nonempty = self._level("mask", depth, nonempty)
        if not nonempty:
            return level.cells[..., 3] >= 0
        return require_rows(Checks("Octree.mask"), self, depth, level.nonempty_rows) >= 0

    def keys(self, depth: int, nonempty: bool = False) -> np.ndarray:
        """ocnn's int64 keys of the real nodes. Works outside `jit` only.

        Args:
            depth: From 0 to the octree's.
            nonempty: Whether to take only the nodes that contain points.
        """
        cells = self._cells("keys", depth, nonempty)
        if isinstance(cells, Tracer):
            Checks("Octree.keys").refuse("the octree", "be concrete", "a traced one", TypeError)
        x, y, z, batch = np.asarray(cells, np.int64)[: int(self.num_nodes(depth, nonempty))].T
        keys = batch << _BATCH_BIT
        for bit in range(depth):
            octant = 4 * ((x >> bit) & 1) + 2 * ((y >> bit) & 1) + ((z >> bit) & 1)
            keys |= octant << (3 * bit)
        return keys

    def neighbors(
        self,
        depth: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int = 1,
        nonempty: bool = False,
    ) -> AnyArray:
        """The `(rows, taps)` table of each row's neighbours; -1 where absent, and on padding.

        With stride 2 it has a row for each non-empty node of `depth - 1`.

        Args:
            depth: From 0 to the octree's.
            kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
            stride: 1 or 2.
            nonempty: Whether to take only the nodes that contain points.
        """
        check = Checks("Octree.neighbors")
        refuse_stack(check, self)
        level, nonempty = self._level("neighbors", depth, nonempty)
        extents, stride = tables.parse_kernel(check, kernel_size, stride)
        if stride == 2 and depth == 0:
            check.refuse("depth", "be at least 1 for stride 2", depth)
        # Nodes that are not split yet have no children, so only this depth's rows matter.
        table = unchecked(self)._neighbors(depth, level, extents, stride, nonempty)
        return require_rows(check, self, depth, table) if nonempty else table

    def _neighbors(
        self, depth: int, level: Level, extents: tables.Extents, stride: int, nonempty: bool
    ) -> AnyArray:
        stored = level.nonempty_neighbors if nonempty and stride == 1 else level.neighbors
        if stored is not None and max(extents) <= 3:
            table = tables.part_of_cube(stored[::8] if stride == 2 else stored, extents)
            if stride == 1:
                return table
        elif depth == 0:
            table = tables.of_roots(level.nonempty_rows if nonempty else level.cells[:, 3], extents)
        else:
            around = self.neighbors(depth - 1, tables.parents_extents(extents), nonempty=True)
            if nonempty and stride == 1:
                table = tables.of_rows(around, extents, level.nonempty_rows)
            else:
                table = tables.of_children(around, extents, octants=1 if stride == 2 else 8)
                # A tree that is still growing has non-empty nodes without children.
                table = module_of(table).where(table < self.num_nodes(depth), table, -1)
        return gather(level.children, table, fill=-1) if nonempty else table

    def input_features(self, spec: str = "ND", nonempty: bool = False) -> AnyArray:
        """float32 features at the finest depth, from the points of each node.

        `spec` picks among these, which always come in this order: N, the mean normal at unit
        length; D, its dot product with L; L, the mean point from the cell's centre, in cells;
        P, the mean point; F, the mean of the points' features.

        Args:
            spec: The letters, such as "ND".
            nonempty: Whether to take only the nodes that contain points.
        """
        check = Checks("Octree.input_features")
        refuse_stack(check, self)
        level, nonempty = self._level("input_features", self.depth, nonempty)
        if not isinstance(spec, str) or not spec or not set(spec.upper()) <= set("NDLPF"):
            check.refuse("spec", "be made of the letters N, D, L, P and F", repr(spec))
        letters = set(spec.upper())
        offsets, normals, features = self._leaves
        for needs, data, name in (("ND", normals, "normals"), ("F", features, "features")):
            if data is None and letters & set(needs):
                expected = (
                    f"have no {' or '.join(needs)}, since the octree was built without {name}"
                )
                check.refuse("spec", expected, repr(spec))
        if "P" in letters:
            refuse_borrowed_cube(check, self, "P")
        xp = module_of(offsets)

        def spread(values: Any) -> AnyArray:
            return values if nonempty else gather(values, level.children)

        def position() -> AnyArray:
            cells = unchecked(self).coords(self.depth, nonempty).astype(np.float32)
            points = (cells + 0.5 + spread(offsets)) * 2.0 ** (1 - self.depth) - 1
            has_points = (level.nonempty_rows if nonempty else level.children) >= 0
            return xp.where(has_points[:, None], points, 0)

        channels = {
            "N": lambda: spread(normals),
            "D": lambda: spread((normals * offsets).sum(-1, keepdims=True)),
            "L": lambda: spread(offsets),
            "P": position,
            "F": lambda: spread(features),
        }
        values = xp.concatenate([get() for key, get in channels.items() if key in letters], -1)
        return require_rows(check, self, self.depth, values) if nonempty else values

    def with_capacity(self, capacity: Capacity | None) -> "Octree":
        """What `build_octree` gives for the same clouds with this capacity. Runs on the host.

        The empty clouds that a larger capacity has added stay in the batch.

        Args:
            capacity: The new shapes, or None for no padding.
        """
        return join_octrees(Checks("Octree.with_capacity"), [self], capacity)

    def lighten(self) -> "Octree":
        """The same tree without its largest table, that of all nodes' neighbours.

        Every op gives the same results on it. Those that need that table compute it in each call;
        with `nonempty=True` they need only the small part for stride 2.
        """
        levels = tuple(level._replace(neighbors=None) for level in self._levels)
        return dataclasses.replace(self, _levels=levels)

    def _level(self, method: str, depth: Any, nonempty: Any = False) -> tuple[Level, bool]:
        check = Checks(f"Octree.{method}")
        depth = check.integer("depth", depth, 0, self.depth)
        return self._levels[depth], check.flag("nonempty", nonempty)

    def _cells(self, method: str, depth: int, nonempty: bool) -> AnyArray:
        check = Checks(f"Octree.{method}")
        refuse_stack(check, self)
        level, nonempty = self._level(method, depth, nonempty)
        if not nonempty:
            return level.cells
        return gather(level.cells, require_rows(check, self, depth, level.nonempty_rows), fill=-1)

    def __repr__(self) -> str:
        return (
            f"Octree(depth={self.depth}, full_depth={self.full_depth}, "
            f"batch_size={self.batch_size})"
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        static = self.depth, self.full_depth, self.batch_size, self._growing, self._borrowed
        return (self._counts, self._levels, self._leaves), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: tuple[Any, ...]) -> "Octree":
        depth, full_depth, batch_size, growing, borrowed = all_static_fields(static)
        counts, levels, leaves = arrays
        # A tree that an exported program returns must have plain values, as every other one has.
        return cls(
            depth, full_depth, batch_size, counts, levels, leaves, bool(growing), int(borrowed)
        )

    # Pickles hold only built-in types and arrays, so that the classes above may change.
    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": 2 if is_light(self) else 1,
            "depth": self.depth,
            "full_depth": self.full_depth,
            "batch_size": self.batch_size,
            "counts": self._counts,
            "levels": [level._asdict() for level in self._levels],
            "leaves": self._leaves._asdict(),
            "growing": self._growing,
            "borrowed": self._borrowed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(read_state(state))
        freeze(self)


# Exported programs store the structure of their arguments under these names. An Octree with other
# leaves would need new ones.
jax.export.register_pytree_node_serialization(
    Octree,
    serialized_name="jax_ops.Octree",
    serialize_auxdata=write_static_fields,
    deserialize_auxdata=read_static_fields,
    from_children=lambda static, arrays: Octree(*static[:3], *arrays, *static[3:]),
)
jax.export.register_namedtuple_serialization(Level, serialized_name="jax_ops.Octree.Level")
jax.export.register_namedtuple_serialization(Leaves, serialized_name="jax_ops.Octree.Leaves")


def nonempty_rows(octree: Octree, depth: int) -> AnyArray:
    """Where each non-empty node is among all the rows of its depth; -1 on padding."""
    return require_rows(Checks("Octree"), octree, depth, octree._levels[depth].nonempty_rows)


def nonempty_ranks(octree: Octree, depth: int) -> AnyArray:
    """`octree.children`, for use as a table of the non-empty rows."""
    return require_rows(Checks("Octree"), octree, depth, octree._levels[depth].children)


def require_rows(check: Checks, octree: Octree, depth: int, guarded: Guarded) -> Guarded:
    """Gives `guarded` back, unless the non-empty nodes of this depth outnumber their rows."""
    rows = octree.num_rows(depth, True)
    if not octree._growing or rows >= octree.num_rows(depth):
        return guarded
    message = (
        f"{check.op}: the new nodes of depth {depth} all count as non-empty until they are split, "
        f"and outnumber the capacity's {rows} non-empty rows. Use nonempty=False until then, or a "
        f"capacity with up to {octree.num_rows(depth)} rows at that depth"
    )
    return refuse_if({message: octree.num_nodes(depth, True) > rows}, guarded, CapacityError)


def unchecked(octree: Octree) -> Octree:
    """The tree without the checks of `require_rows`, where missing rows change nothing."""
    return dataclasses.replace(octree, _growing=False) if octree._growing else octree


def refuse_borrowed_cube(check: Checks, octree: Octree, what: str) -> None:
    """For what follows the size of the cube, which a larger cloud of the batch may have set."""
    if octree._borrowed:
        raise ValueError(
            f"{check.op}: {what} would depend on a cloud's batch mates, since the largest of them "
            f"set the octree's depth, {octree.depth}. Give build_from_voxels a depth"
        )


def is_light(octree: Octree) -> bool:
    return octree._levels[0].neighbors is None


def join_octrees(check: Checks, octrees: Sequence[Octree], capacity: Capacity | None) -> Octree:
    """One batch of their clouds, on the host. They have the same depths and kinds of point data."""
    for octree in octrees:
        refuse_stack(check, octree)
        refuse_tracer(check, "the octree", octree.children(0))
        require_rows(check, octree, octree.depth, ())
    depths = octrees[0].depth, octrees[0].full_depth
    clouds = sum(octree.batch_size for octree in octrees)
    # A larger capacity brings further, empty clouds.
    wanted = max(clouds, getattr(capacity, "batch_size", 0))
    size = parse_batch_size(check, wanted, clouds, capacity, *depths)
    parts = [Arrays(*octree.tree_flatten()[0]) for octree in jax.device_get(octrees)]
    counts, levels, leaves = joining.join(check, parts, depths[1], capacity)
    # A capacity fixes the depth for every batch.
    borrowed = max(octree._borrowed for octree in octrees) if capacity is None else 0
    return freeze(Octree(*depths, size, counts, levels, leaves, _borrowed=borrowed))


def freeze(octree: Octree) -> Octree:
    """Makes the NumPy leaves read-only, since methods hand them out without a copy."""
    for leaf in jax.tree.leaves(octree):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return octree


def describe_shapes(octree: Octree) -> dict[str, Any]:
    """All that decides the structure and shapes of the pytree."""
    _, normals, features = octree._leaves
    return {
        "depth": octree.depth,
        "full_depth": octree.full_depth,
        "batch_size": octree.batch_size,
        "being light": is_light(octree),
        "still growing": octree._growing,
        "the depths that a larger cloud has added": octree._borrowed,
        "the stacked axes": octree.children(0).shape[:-1],
        "the non-empty rows": [octree.num_rows(depth, True) for depth in range(octree.depth + 1)],
        "the channels of normals": None if normals is None else normals.shape[-1],
        "the channels of features": None if features is None else features.shape[-1],
    }


def refuse_stack(check: Checks, octree: Octree) -> None:
    if stacked := octree.children(0).shape[:-1]:
        check.refuse("octree", "be one octree (use vmap over a stack)", f"a stack of {stacked}")


def parse_octree(check: Checks, name: str, octree: Any) -> Octree:
    if not isinstance(octree, Octree):
        check.refuse(name, "be an Octree", type(octree).__name__, TypeError)
    return octree
