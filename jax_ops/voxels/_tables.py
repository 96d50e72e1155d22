"""The tables of neighbours that `sparse_conv` takes."""

import weakref
from dataclasses import replace
from typing import Any

import jax

from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.refusal import refuse_if
from jax_ops._core.unpromised import Tracer
from jax_ops.voxels import _kernels
from jax_ops.voxels._geometry import Geometry, Sizes, Window
from jax_ops.voxels._grid import Grid, parse_grid

# Each grid's indices and tables onto itself, for calls outside `jit`. Inside, XLA merges calls.
_own_tables = weakref.WeakKeyDictionary[Grid, dict[_kernels.Options, tuple[Any, jax.Array]]]()


def neighbors(
    grid: Grid,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes | None = None,
    dilation: Sizes = 1,
    *,
    onto: Grid | None = None,
    inverse: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The table with which `sparse_conv` takes features on `grid` to the rows of `onto`.

    Each size is an int, or three for z, y and x. The taps go through z, y and x, and x is fastest.

    Args:
        grid: The grid of the features.
        kernel_size: The window's extents.
        stride: It must be 1 without `onto`.
        padding: By default the window is centred on its cell, or has no padding if only that
            gives the coarser grid's shape.
        dilation: The distance between the taps.
        onto: What `downsample` gives for the same sizes. By default it is `grid` itself, for a
            submanifold convolution.
        inverse: Whether `onto` is the finer grid, from which `downsample` made `grid`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows of onto, taps)` int32: rows of `grid`, and -1 where a tap has none.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 0, 0, 1], [0, 0, 0, 2]], (1, 1, 4), 1)
        >>> jax_ops.voxels.neighbors(grid, (1, 1, 3)).tolist()
        [[-1, 0, 1], [0, 1, -1]]
    """
    check = Checks("neighbors")
    grid, implementation = parse_grid(check, "grid", grid), check.implementation(implementation)
    window = Window.parse(check, kernel_size, stride, padding, dilation)
    inverse = check.flag("inverse", inverse)
    if onto is None:
        if inverse or max(window.stride) > 1:
            check.refuse("onto", "be given with a stride, or for an inverse", None)
        if padding is None:
            require_odd(check, window)
        return onto_itself(grid, window, implementation)
    onto = parse_grid(check, "onto", onto)
    fine, coarse = (onto, grid) if inverse else (grid, onto)
    if padding is None:
        window = _with_the_padding_that_fits(check, window, fine, coarse)
    return between(check, fine, coarse, window, inverse, implementation)


def _with_the_padding_that_fits(check: Checks, centred: Window, fine: Grid, coarse: Grid) -> Window:
    windows = {centred, centred._replace(padding=(0, 0, 0))}
    fitting = [window for window in windows if window.coarse_shape(fine.shape) == coarse.shape]
    if len(fitting) > 1:
        expected = f"be given, since both 0 and {centred.padding} give the shape {coarse.shape}"
        check.refuse("padding", expected, None)
    return fitting[0] if fitting else centred


def require_odd(check: Checks, window: Window) -> None:
    if not all(taps % 2 for taps in window.taps):
        check.refuse("kernel_size", "be odd, for a window that is centred on its cell", window.taps)


def onto_itself(grid: Grid, window: Window, implementation: Implementation) -> jax.Array:
    geometry = Geometry(window, grid.batch_size, grid.shape, grid.shape)
    options = _kernels.Options(implementation, geometry)
    # A NumPy array may have been changed in place since the last call.
    known = _own_tables.setdefault(grid, {}) if isinstance(grid.indices, jax.Array) else {}
    indices, table = known.get(options, (None, None))
    if indices is grid.indices and table is not None and not table.is_deleted():
        return table
    table = _kernels.neighbors(grid.indices, grid.indices, options=options)
    if not isinstance(table, Tracer):
        known[options] = grid.indices, table
    return table


def between(
    check: Checks,
    fine: Grid,
    coarse: Grid,
    window: Window,
    inverse: bool,
    implementation: Implementation,
) -> jax.Array:
    """The table has the coarse grid's rows, or the fine one's for the inverse."""
    relation = "grid must be what `downsample` gives for onto"
    relation = relation if inverse else "onto must be what `downsample` gives for grid"
    shape = window.coarse_shape(fine.shape)
    if (coarse.shape, coarse.batch_size) != (shape, fine.batch_size):
        raise ValueError(
            f"{check.op}: {relation} with these sizes, which is {fine.batch_size} clouds of shape "
            f"{shape}, got {coarse.batch_size} of shape {coarse.shape}"
        )
    geometry = Geometry(window, fine.batch_size, fine.shape, shape)
    options = _kernels.Options(implementation, geometry)
    table = _kernels.neighbors(fine.indices, coarse.indices, options=options)
    if not inverse:
        return table
    # Another scan's grid has the right shape. XLA shares these two calls with the strided layer.
    capacity = len(coarse.indices)
    first, count = _kernels.downsample(fine.indices, options=replace(options, capacity=capacity))
    has_strays = (coarse.mask & (table < 0).all(1)).any()
    lacks_voxels = (count != coarse.mask.sum()) & (first != coarse.indices).any()
    message = f"{check.op}: {relation}, but it has other voxels"
    indices = refuse_if({message: has_strays | lacks_voxels}, coarse.indices)
    return _kernels.neighbors(indices, fine.indices, options=replace(options, inverse=True))
