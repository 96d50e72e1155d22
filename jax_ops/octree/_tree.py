"""The octree as an immutable pytree, and the tables that derive from it."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._checks import AnyArray, Checks

if TYPE_CHECKING:
    from jax_ops.octree._capacity import Capacity

_PICKLE_FORMAT = 1
_OFFSETS = {1: (0,), 2: (0, 1), 3: (-1, 0, 1)}
_BATCH_BIT = 48


class Level(NamedTuple):
    """The int32 arrays of one depth, with -1 on padding. csrc/octree/builder.h has their order."""

    cells: Any  # (rows, 4): x, y, z and the batch id.
    children: Any  # (rows,)
    neighbors: Any  # (rows, 27)
    nonempty_rows: Any  # (non-empty rows,): where each is among all rows.
    nonempty_neighbors: Any  # (non-empty rows, 27)


class Leaves(NamedTuple):
    """What the points give each non-empty node of the finest depth; 0 on padding."""

    offsets: Any  # The mean point, from the cell's centre, in cells.
    normals: Any | None
    features: Any | None


def module_of(*arrays: Any) -> Any:
    """NumPy while everything is on the host, so that a loader's worker starts no JAX backend."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def take_rows(array: AnyArray, rows: AnyArray, fill: int) -> AnyArray:
    """`array[rows]`, with `fill` for a row of -1."""
    xp = module_of(array, rows)
    if array.shape[0] == 0:
        return xp.full((*rows.shape, *array.shape[1:]), fill, array.dtype)
    present = (rows >= 0).reshape(rows.shape + (1,) * (array.ndim - 1))
    # Clipping alone would do, but checkify would report each -1.
    return xp.where(present, xp.take(array, xp.maximum(rows, 0), axis=0, mode="clip"), fill)


def parse_kernel(check: Checks, kernel_size: Any, stride: Any) -> tuple[tuple[int, ...], int]:
    return check.integers("kernel_size", kernel_size, 3, 1, 3), check.integer(
        "stride", stride, 1, 2
    )


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Octree:
    """A batch of point clouds as an octree. `build_octree` makes one.

    Features at a depth have a row for every node there or, with `nonempty`, for every node that
    contains points. Real rows come first, and any padding after them. As built, the leaves of this
    pytree are NumPy arrays and so are the methods' results; under `jit` they are JAX's.
    """

    depth: int
    full_depth: int
    batch_size: int
    _counts: Any  # (depth + 1, 2): the real nodes, all and non-empty.
    _levels: tuple[Level, ...]
    _leaves: Leaves

    def num_rows(self, depth: int, nonempty: bool = False) -> int:
        """The static number of feature rows, padding included."""
        level, nonempty = self._level("num_rows", depth, nonempty)
        return (level.nonempty_rows if nonempty else level.children).shape[-1]

    def num_nodes(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The number of real nodes, as an int32 array."""
        _, nonempty = self._level("num_nodes", depth, nonempty)
        return self._counts[..., depth, int(nonempty)]

    def children(self, depth: int) -> AnyArray:
        """Each node's rank among the non-empty ones, or -1. Rank r owns rows 8r to 8r + 7 below."""
        return self._level("children", depth)[0].children

    def batch_id(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The cloud of each row; -1 on padding."""
        return self._cells("batch_id", depth, nonempty)[..., 3]

    def coords(self, depth: int, nonempty: bool = False) -> AnyArray:
        """The x, y, z cell of each row; -1 on padding."""
        return self._cells("coords", depth, nonempty)[..., :3]

    def mask(self, depth: int, nonempty: bool = False) -> AnyArray:
        """True on real rows."""
        level, nonempty = self._level("mask", depth, nonempty)
        return (level.nonempty_rows if nonempty else level.cells[..., 3]) >= 0

    def keys(self, depth: int, nonempty: bool = False) -> np.ndarray:
        """ocnn's int64 keys of the real nodes. Works outside `jit` only."""
        cells = self._cells("keys", depth, nonempty)
        if isinstance(cells, jax.core.Tracer):
            Checks("Octree.keys").refuse("the octree", "be concrete", "a traced one", TypeError)
        x, y, z, batch = np.asarray(cells, np.int64)[: int(self.num_nodes(depth, nonempty))].T
        keys = batch << _BATCH_BIT
        for bit in range(depth):
            keys |= ((x >> bit & 1) << 2 | (y >> bit & 1) << 1 | z >> bit & 1) << 3 * bit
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
        """
        check = Checks("Octree.neighbors")
        refuse_stack(check, self)
        level, nonempty = self._level("neighbors", depth, nonempty)
        extents, stride = parse_kernel(check, kernel_size, stride)
        if stride == 2 and depth == 0:
            check.refuse("depth", "be at least 1 for stride 2", depth)
        table = level.nonempty_neighbors if nonempty and stride == 1 else level.neighbors
        if stride == 2:
            table = table[::8]
        if extents != (3, 3, 3):
            offsets = itertools.product(*(_OFFSETS[extent] for extent in extents))
            columns = np.array([9 * x + 3 * y + z + 13 for x, y, z in offsets], np.int32)
            table = module_of(table).take(table, columns, axis=-1)
        return take_rows(level.children, table, -1) if nonempty and stride == 2 else table

    def input_features(self, spec: str = "ND", nonempty: bool = False) -> AnyArray:
        """float32 features at the finest depth, from the points of each node.

        `spec` picks among these, which always come in this order: N, the mean normal at unit
        length; D, its dot product with L; L, the mean point from the cell's centre, in cells;
        P, the mean point; F, the mean of the points' features.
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
        xp = module_of(offsets)

        def position() -> AnyArray:
            cells = self.coords(self.depth, True).astype(np.float32)
            points = (cells + 0.5 + offsets) * 2.0 ** (1 - self.depth) - 1
            return xp.where(self.mask(self.depth, True)[:, None], points, 0)

        channels = {
            "N": lambda: normals,
            "D": lambda: (normals * offsets).sum(-1, keepdims=True),
            "L": lambda: offsets,
            "P": position,
            "F": lambda: features,
        }
        values = xp.concatenate([get() for key, get in channels.items() if key in letters], -1)
        return values if nonempty else take_rows(values, level.children, 0)

    def with_capacity(self, capacity: "Capacity | None") -> "Octree":
        """What `build_octree` gives for the same clouds with this capacity. Runs on the host.

        The empty clouds that a larger capacity has added stay in the batch.
        """
        from jax_ops.octree._build import rebuild  # That module imports this one.

        return rebuild(self, capacity)

    def _level(self, method: str, depth: Any, nonempty: Any = False) -> tuple[Level, bool]:
        check = Checks(f"Octree.{method}")
        depth = check.integer("depth", depth, 0, self.depth)
        return self._levels[depth], check.flag("nonempty", nonempty)

    def _cells(self, method: str, depth: int, nonempty: bool) -> AnyArray:
        refuse_stack(Checks(f"Octree.{method}"), self)
        level, nonempty = self._level(method, depth, nonempty)
        return take_rows(level.cells, level.nonempty_rows, -1) if nonempty else level.cells

    def __repr__(self) -> str:
        return (
            f"Octree(depth={self.depth}, full_depth={self.full_depth}, "
            f"batch_size={self.batch_size})"
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, int, int]]:
        static = self.depth, self.full_depth, self.batch_size
        return (self._counts, self._levels, self._leaves), static

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int, int], arrays: tuple[Any, ...]) -> "Octree":
        return cls(*static, *arrays)

    # Pickles hold only built-in types and arrays, so that the classes above may change.
    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _PICKLE_FORMAT,
            "depth": self.depth,
            "full_depth": self.full_depth,
            "batch_size": self.batch_size,
            "counts": self._counts,
            "levels": [level._asdict() for level in self._levels],
            "leaves": self._leaves._asdict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError(
                f"Octree: this pickle has format {state['format']}, and this release of jax_ops "
                f"reads format {_PICKLE_FORMAT}. Upgrade jax_ops."
            )
        vars(self).update(
            depth=state["depth"],
            full_depth=state["full_depth"],
            batch_size=state["batch_size"],
            _counts=state["counts"],
            _levels=tuple(Level(**level) for level in state["levels"]),
            _leaves=Leaves(**state["leaves"]),
        )
        freeze(self)


# Exported programs store the structure of their arguments under these names. An Octree with other
# leaves would need new ones.
jax.export.register_pytree_node_serialization(
    Octree,
    serialized_name="jax_ops.Octree",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)
jax.export.register_namedtuple_serialization(Level, serialized_name="jax_ops.Octree.Level")
jax.export.register_namedtuple_serialization(Leaves, serialized_name="jax_ops.Octree.Leaves")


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
