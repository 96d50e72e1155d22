"""The grid that a strided convolution gives."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.refusal import is_known, refuse_if
from jax_ops.voxels import _capacity, _kernels
from jax_ops.voxels._geometry import MOST_ROWS, Geometry, Sizes, Window
from jax_ops.voxels._grid import Grid, check_volume, parse_grid, unchecked

Overflow = Literal["error", "drop"]


def downsample(
    grid: Grid,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    capacity: int | None = None,
    overflow: Overflow = "error",
    implementation: Implementation = "auto",
) -> tuple[Grid, jax.Array]:
    """The grid of spconv's `SparseConv3d`: a row wherever the window holds a voxel.

    Each size is an int, or three for z, y and x. An extent `n` becomes
    `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        grid: The finer grid.
        kernel_size: The window's extents.
        stride: The window's steps.
        padding: Empty cells round the grid.
        dilation: The distance between the taps.
        capacity: The rows of the result, with padding. It is needed under `jit`, and
            `plan_capacity` finds it. By default there are as many as it takes.
        overflow: For more voxels than that, "error", or "drop" to lose the last ones.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        The grid, whose rows are sorted by cloud, z, y and x, and the number of voxels dropped.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 0, 0, 3]], (1, 1, 8), 1)
        >>> coarse, _ = jax_ops.voxels.downsample(grid, 3, 2, padding=1)
        >>> coarse.shape, coarse.indices[:, 3].tolist()
        ((1, 1, 4), [1, 2])
    """
    check = Checks("downsample")
    window = Window.parse(check, kernel_size, stride, padding, dilation)
    overflow = check.choice("overflow", overflow, get_args(Overflow))
    return coarsen(
        check, parse_grid(check, "grid", grid), window, capacity, overflow, implementation
    )


def coarsen(
    check: Checks,
    grid: Grid,
    window: Window,
    capacity: Any,
    overflow: Overflow,
    implementation: Any,
) -> tuple[Grid, jax.Array]:
    shape = window.coarse_shape(grid.shape)
    if min(shape) < 1:
        check.refuse("kernel_size", f"fit the padded grid of shape {grid.shape}", window.taps)
    check_volume(check, shape, grid.batch_size)
    geometry = Geometry(window, grid.batch_size, grid.shape, shape)
    options = functools.partial(_kernels.Options, check.implementation(implementation), geometry)
    capacity = None if capacity is None else check.integer("capacity", capacity, 0, MOST_ROWS)
    need = _capacity.need_in_place_of(capacity, len(grid.indices))
    if need:
        capacity = need.trial
    elif capacity is None:
        capacity = _count_now(check, grid, options(capacity=0))
    indices, count = _kernels.downsample(grid.indices, options=options(capacity=capacity))
    if need:
        jax.debug.callback(need.note, count)
    elif overflow == "error":
        voxels = f"its {int(count)} voxels" if is_known(count) else "its voxels"
        message = (
            f"{check.op}: the grid of shape {shape} has more than capacity={capacity} rows. "
            f"Give it room for {voxels}; `plan_capacity` finds capacities from sample scans."
        )
        indices = refuse_if({message: count > capacity}, indices)
    return unchecked(indices, shape, grid.batch_size), jnp.maximum(count - capacity, 0)


def _count_now(check: Checks, grid: Grid, options: _kernels.Options) -> int:
    if not is_known(grid.indices):
        expected = "be given under jit or vmap, where shapes are fixed (`plan_capacity` finds it)"
        check.refuse("capacity", expected, None)
    # A compiled function gives real arrays even while a caller is being traced.
    lowered = _kernels.downsample.lower(grid.indices, options=options)  # type: ignore[attr-defined]
    return int(lowered.compile()(grid.indices)[1])
