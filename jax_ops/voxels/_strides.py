"""The grid that a strided convolution gives, and how many rows it needs."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.refusal import is_known, refuse_if
from jax_ops.voxels import _kernels
from jax_ops.voxels._geometry import Geometry, Sizes, Window
from jax_ops.voxels._grid import Grid, check_volume, parse_grid, unchecked

Overflow = Literal["error", "drop"]
MOST_ROWS = 2**31 - 1


class Need(NamedTuple):
    """What one call of `downsample` was given, and how many rows it made."""

    capacity: int | None
    rows: int


_needs = contextvars.ContextVar[list[Need] | None]("needs", default=None)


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
    if capacity is None or _needs.get() is not None:
        indices = _all_rows(check, grid, options, capacity)
        return unchecked(indices, shape, grid.batch_size), jnp.int32(0)
    indices, count = _kernels.downsample(grid.indices, options=options(capacity=capacity))
    if overflow == "error":
        voxels = f"its {int(count)} voxels" if is_known(count) else "its voxels"
        message = (
            f"{check.op}: the grid of shape {shape} has more than capacity={capacity} rows. "
            f"Give it room for {voxels}; `plan_capacity` finds capacities from sample scans."
        )
        indices = refuse_if({message: count > capacity}, indices)
    return unchecked(indices, shape, grid.batch_size), jnp.maximum(count - capacity, 0)


def _all_rows(check: Checks, grid: Grid, options: Any, capacity: int | None) -> jax.Array:
    needs = _needs.get()
    if not is_known(grid.indices) and needs is not None:
        raise ValueError("plan_capacity: the function must not put its grids through jit or remat")
    if not is_known(grid.indices):
        expected = "be given under jit or vmap, where shapes are fixed (`plan_capacity` finds it)"
        check.refuse("capacity", expected, None)

    def run_now(rows: int) -> Any:
        """A compiled function gives real arrays even while a caller is being traced."""
        lowered = _kernels.downsample.lower(grid.indices, options=options(capacity=rows))  # type: ignore[attr-defined]
        return lowered.compile()(grid.indices)

    count = int(run_now(0)[1])  # The first call only counts.
    indices, _ = run_now(count)
    if needs is not None:
        needs.append(Need(capacity, count))
    return indices


@contextlib.contextmanager
def _noting_needs() -> Iterator[list[Need]]:
    token = _needs.set(needs := list[Need]())
    try:
        yield needs
    finally:
        _needs.reset(token)


def needs_of(
    trace: Callable[[Sequence[Any]], Any], samples: Iterable[Sequence[Any]]
) -> list[list[Need]]:
    """For each sample, what every `downsample` needs while `trace(sample)` runs."""
    check, found = Checks("plan_capacity"), []
    for sample in samples:
        if not isinstance(sample, tuple | list):
            check.refuse("samples", "be tuples of arguments", type(sample).__name__, TypeError)
        with _noting_needs() as needs:
            trace(sample)
        found.append(needs)
    if not found:
        check.refuse("samples", "have at least one", "none")
    return found


def with_headroom(rows: int, headroom: Any) -> int:
    check = Checks("plan_capacity")
    if check.positive("headroom", headroom) < 1:
        check.refuse("headroom", "be at least 1", headroom)
    return int(np.ceil(rows * headroom))


def plan_capacity(
    function: Callable[..., Any], samples: Iterable[Sequence[Any]], *, headroom: float = 1.25
) -> list[int]:
    """A capacity for each strided layer or `downsample` that a function calls, in that order.

    It computes only the grids, and ignores the capacities that they have now. For an NNX model,
    `jax_ops.nnx.plan_capacity` also sets them.

    Args:
        function: Such as a Linen model's `init`, with its key bound.
        samples: Its arguments for each of some typical batches, as tuples.
        headroom: Each capacity is the most rows of any sample, times this.

    Examples:
        >>> grid = jax_ops.voxels.Grid([[0, 1, 1, 1]], 8, 1)
        >>> halve = lambda grid: jax_ops.voxels.downsample(grid, 3, 2, 1)
        >>> jax_ops.voxels.plan_capacity(halve, [(grid,)])
        [10]
    """
    found = needs_of(lambda sample: jax.eval_shape(lambda: function(*sample)), samples)
    if len(counts := set(map(len, found))) > 1:
        expected = "downsample equally often for every sample"
        Checks("plan_capacity").refuse("function", expected, f"{sorted(counts)} times")
    most = (max(need.rows for need in needs) for needs in zip(*found, strict=True))
    return [with_headroom(rows, headroom) for rows in most]
