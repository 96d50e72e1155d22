"""Finds how many rows each strided grid needs, by running a model's grids with trial capacities."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._core.checks import Checks


@dataclasses.dataclass
class Need:
    """Of one call of `downsample`."""

    capacity: int | None  # What the model gave it.
    trial: int  # What it gets instead.
    counts: list[int] = dataclasses.field(default_factory=list)

    def note(self, count: Any) -> None:
        self.counts.append(int(count))

    @property
    def rows(self) -> int:
        return max(self.counts, default=0)


@dataclasses.dataclass(eq=False)
class _Run:
    earlier: list[Need]
    planned: Container[int | None] | None  # The capacities to replace, or None for all.
    needs: list[Need] = dataclasses.field(default_factory=list)


# It is part of jit's key, so a trial neither finds a function's real trace nor leaves its own.
_current_run: Any = jax.make_user_context(None)


def need_in_place_of(capacity: int | None, fine_rows: int) -> Need | None:
    """None, unless this call's capacity is being planned."""
    run = _current_run.value
    if run is None or (run.planned is not None and capacity not in run.planned):
        return None
    trial = 2 * fine_rows
    if len(run.needs) < len(run.earlier):
        before = run.earlier[len(run.needs)]
        trial = max(before.trial, 2 * before.rows)
    run.needs.append(Need(capacity, trial))
    return run.needs[-1]


def needs_of(
    function: Callable[..., Any],
    samples: Iterable[Sequence[Any]],
    planned: Container[int | None] | None = None,
) -> list[list[Need]]:
    """For each sample, what every `downsample` needs in `function(*sample)`."""
    check, found = Checks("plan_capacity"), list[list[Need]]()
    for sample in samples:
        if not isinstance(sample, tuple | list):
            check.refuse("samples", "be tuples of arguments", type(sample).__name__, TypeError)
        needs = _try(function, sample, _Run(found[-1] if found else [], planned))
        while any(need.rows > need.trial for need in needs):
            needs = _try(function, sample, _Run(needs, planned))
        found.append(needs)
    if not found:
        check.refuse("samples", "have at least one", "none")
    return found


def _try(function: Callable[..., Any], sample: Sequence[Any], run: _Run) -> list[Need]:
    def without_results() -> None:
        """So only what the counts depend on is compiled."""
        function(*sample)

    with _current_run(run):
        jax.jit(without_results)()
    jax.effects_barrier()
    return run.needs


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
    found = needs_of(function, samples)
    if len(counts := set(map(len, found))) > 1:
        expected = "downsample equally often for every sample"
        Checks("plan_capacity").refuse("function", expected, f"{sorted(counts)} times")
    most = (max(need.rows for need in needs) for needs in zip(*found, strict=True))
    return [with_headroom(rows, headroom) for rows in most]
