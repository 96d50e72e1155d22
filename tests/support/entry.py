"""What an op tells the generic suites about itself."""

import dataclasses
from collections.abc import Callable

import pytest

from tests.support import registry
from tests.support.case import Case
from tests.support.sharding import Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    # The files and folders that its results depend on, but for the code that all ops share.
    sources: list[str]
    cases: dict[str, Case]  # They go through every transformation.
    edges: dict[str, Case]  # Empty inputs, odd sizes and other options: values and gradients.
    layouts: dict[str, Layout]
    larges: dict[str, Case]  # Sizes that fill a GPU.
    # Just large enough for a card's number of multiprocessors to change the launch.
    plans: dict[str, Case]
    # Each makes a case of random shapes and options from a `Draw`, of tests/support/drawing.py.
    random: dict[str, Callable]
    # Rows of a pattern of CUDA kernels' names, their number, and the instructions that each has.
    ptx: list[tuple[str, int, list[str]]]
    # Gives the programs to store, by name: a function, and its arguments. The first axis of the
    # first may be sharded four ways. Together they must call each of the op's kernels.
    programs: Callable[[], dict[str, tuple]]
    # The same from a generator, at sizes where XLA would split a sum among its threads.
    long_sums: Callable[..., dict[str, tuple]]

    @property
    def kernels(self):
        """Those that have a CUDA form."""
        return {name for case in self._small_cases for name in case.kernels}

    @property
    def cpu_kernels(self):
        return self.kernels | {name for case in self._small_cases for name in case.fused_kernels}

    @property
    def uses_tensor_cores(self):
        return any(each.startswith("mma") for *_, instructions in self.ptx for each in instructions)

    @property
    def _small_cases(self):
        return [*self.cases.values(), *self.edges.values()]


def each(argument, field):
    """Parametrises a test by a table of all ops, such as "cases"."""
    parameters = [
        pytest.param(value, id=f"{name}-{key}", marks=pytest.mark.op(name))
        for name in registry.NAMES
        for key, value in getattr(registry.entry(name), field).items()
    ]
    return pytest.mark.parametrize(argument, parameters)
