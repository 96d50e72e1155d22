"""The occupied cells of a batch of voxel grids."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import AnyArray, ArrayOrList, Checks
from jax_ops._core.refusal import is_known, refuse_if
from jax_ops._core.row_moves import scatter_add
from jax_ops.voxels import _kernels
from jax_ops.voxels._geometry import LONGEST_SIDE, MOST_CELLS, Geometry, Sizes, Triple, Window


@dataclasses.dataclass(init=False, eq=False, repr=False)
class Grid:
    """Which cells have a row of features. It is a pytree, whose only array is `indices`.

    A repeated index, or one outside the grid, is an error, also under `jit`.

    Args:
        indices: `(N, 4)` integers: the cloud, z, y and x of each row, in any order. A row whose
            cloud is -1 is padding.
        shape: The extents in z, y and x, or one for all. Empty cells cost nothing.
        batch_size: The number of clouds.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 1, 2, 3], [-1, -1, -1, -1]], (2, 4, 4), 1)
        >>> grid.mask.tolist()
        [True, False]
    """

    indices: AnyArray
    shape: Triple
    batch_size: int

    def __init__(self, indices: ArrayOrList, shape: Sizes, batch_size: int) -> None:
        check = Checks("Grid")
        self.shape = check.integers("shape", shape, 3, 1, LONGEST_SIDE)
        self.batch_size = check.integer("batch_size", batch_size, 1, LONGEST_SIDE)
        check_volume(check, self.shape, self.batch_size)
        rows = check.array("indices", indices)
        if not jnp.issubdtype(rows.dtype, jnp.integer):
            check.refuse("indices", "have an integer dtype", rows.dtype, TypeError)
        check.shape("indices", rows, "N", 4, why="with rows of cloud, z, y and x")
        check.static("indices", rows.shape)
        self.indices = (
            self._checked_now(check, rows) if is_known(rows) else self._checked_later(rows)
        )

    @property
    def mask(self) -> AnyArray:
        """`(N,)`, and True on the real rows."""
        return self.indices[..., 0] >= 0

    def __repr__(self) -> str:
        rows = np.shape(self.indices)[:-1]
        return f"Grid(rows={rows}, shape={self.shape}, batch_size={self.batch_size})"

    @property
    def _expected(self) -> str:
        return f"lie within {self.batch_size} clouds of shape {self.shape}, in z, y and x"

    def _checked_now(self, check: Checks, indices: AnyArray) -> AnyArray:
        """In NumPy, so that a loader's worker starts no JAX backend."""
        rows, extents = np.asarray(indices), (self.batch_size, *self.shape)
        real = rows[rows[:, 0] != -1]
        if (outside := real[((real < 0) | (real >= np.array(extents))).any(1)]).size:
            check.refuse("indices", self._expected, f"the row {outside[0].tolist()}")
        cells = np.sort(np.ravel_multi_index(tuple(real.T.astype(np.int64)), extents))
        if (repeated := cells[1:][cells[1:] == cells[:-1]]).size:
            row = list(map(int, np.unravel_index(repeated[0], extents)))
            check.refuse("indices", "name each voxel once", f"the row {row} again")
        if isinstance(indices, jax.Array) and indices.dtype == np.int32:
            return indices
        return rows.astype(np.int32)

    def _checked_later(self, indices: Any) -> jax.Array:
        rows = indices.astype(np.int32)
        window = Window((1,) * 3, (1,) * 3, (0,) * 3, (1,) * 3)
        options = _kernels.Options(
            "auto", Geometry(window, self.batch_size, self.shape, self.shape)
        )
        firsts, is_real = _kernels.neighbors(rows, rows, options=options)[:, 0], rows[:, 0] != -1
        has_wrapped = ((rows.astype(indices.dtype) != indices) | ((rows < 0) != (indices < 0))).any(
            1
        )
        faults = {
            f"Grid: indices must {self._expected}": (is_real & (firsts < 0)) | has_wrapped,
            "Grid: indices must name each voxel once": is_real
            & (firsts != jnp.arange(len(rows), dtype=np.int32)),
        }
        return refuse_if(faults, rows)


def unchecked(indices: Any, shape: Triple, batch_size: int) -> Grid:
    grid = object.__new__(Grid)
    grid.indices, grid.shape, grid.batch_size = indices, shape, batch_size
    return grid


jax.tree_util.register_pytree_with_keys(
    Grid,
    lambda grid: (
        [(jax.tree_util.GetAttrKey("indices"), grid.indices)],
        (grid.shape, grid.batch_size),
    ),
    lambda static, leaves: unchecked(next(iter(leaves)), *static),
)
jax.export.register_pytree_node_serialization(
    Grid,
    serialized_name="jax_ops.voxels.Grid",
    serialize_auxdata=lambda static: np.array([*static[0], static[1]], "<i8").tobytes(),
    deserialize_auxdata=lambda data: (
        tuple(np.frombuffer(data, "<i8")[:3].tolist()),
        int(np.frombuffer(data, "<i8")[3]),
    ),
)


def check_volume(check: Checks, shape: Triple, batch_size: int) -> None:
    if batch_size * math.prod(shape) > MOST_CELLS or max(shape) > LONGEST_SIDE:
        expected = "have at most 2^30 cells along a side, and 2^62 in all"
        check.refuse("the grid", expected, f"{batch_size} clouds of shape {shape}")


def parse_grid(check: Checks, name: str, grid: Any) -> Grid:
    if not isinstance(grid, Grid):
        check.refuse(name, "be a voxels.Grid", type(grid).__name__, TypeError)
    why = "(take one of a stack with vmap)" if grid.indices.ndim > 2 else ""
    check.shape(f"{name}.indices", grid.indices, "N", 4, why=why)
    check.static(f"{name}.indices", grid.indices.shape)
    if grid.indices.dtype != np.int32:
        check.refuse(f"{name}.indices", "have dtype int32", grid.indices.dtype, TypeError)
    return grid


def to_dense(x: ArrayLike, grid: Grid) -> jax.Array:
    """The features in their cells, with zeros in the empty ones. It is differentiable in `x`.

    Args:
        x: `(N, C)`, with a row for each of the grid's. Those on padding are ignored.
        grid: A `Grid`.

    Returns:
        `(batch_size, z, y, x, C)`. spconv's `dense()` has the channels second.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 0, 0, 2]], (1, 1, 3), 1)
        >>> jax_ops.voxels.to_dense(jnp.array([[7.0]]), grid).ravel().tolist()
        [0.0, 0.0, 7.0]
    """
    check = Checks("to_dense")
    features, grid = check.floats("x", x), parse_grid(check, "grid", grid)
    check.shape("x", features, len(grid.indices), "C", why="for this grid")
    if grid.batch_size * math.prod(grid.shape) >= 2**31:
        check.refuse("grid", "have fewer than 2^31 cells (downsample it first)", grid)
    return _to_dense(features, grid.indices, options=(grid.batch_size, *grid.shape))


@ffi.jit_op(keeps_sharding_of="no axes")
def _to_dense(x: jax.Array, indices: jax.Array, options: tuple[int, ...]) -> jax.Array:
    cells = indices[:, 0]
    for column in (1, 2, 3):
        cells = cells * options[column] + indices[:, column]
    dense = scatter_add(x, jnp.where(indices[:, 0] >= 0, cells, -1), math.prod(options))
    return dense.reshape(*options, x.shape[1])
