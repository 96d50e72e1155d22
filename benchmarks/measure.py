"""Checks that a workload's contestants agree, and times them in turn."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import jax

from benchmarks import heap, peers
from benchmarks.results import Measurement
from benchmarks.workload import Contestant, Disagreement, Missing, Role, Workload

DIFFERS = "it differs from jax_ops"  # How the reason starts for one that computes something else.
_ROUND_SECONDS = 0.1
_LEAST_INPUT_FOR_PEAK = 2**20  # The system counts resident memory too coarsely for less.


@dataclasses.dataclass
class _Ready:
    contestant: Contestant
    measurement: Measurement
    forward: Callable[[], Any]
    step: Callable[[], Any] | None

    def run(self) -> Any:
        return _wait((self.step or self.forward)())


def measure(
    workload: Workload,
    rounds: int,
    roles: Collection[Role] = frozenset(Role),
    progress: Callable[[str], None] = lambda _: None,
) -> tuple[list[Measurement], dict[str, str]]:
    """Also gives the reason for each contestant that did not take part."""
    entrants: list[Contestant | Missing] = list(workload.contestants)
    if workload.timed and (Role.PEER in roles or Role.COMPILED in roles):
        entrants += workload.peers()
    missing = {each.name: each.reason for each in entrants if isinstance(each, Missing)}
    chosen = [c for c in entrants if isinstance(c, Contestant) and c.role in {Role.OURS, *roles}]
    field: list[_Ready] = []
    expected = None
    for contestant in sorted(chosen, key=lambda each: list(Role).index(each.role)):
        progress(f"preparing {contestant.name}")
        try:
            ready = _prepare(contestant, workload.timed)
            if workload.timed and not field:
                expected = ready.run()
            elif workload.timed and contestant.check:
                contestant.check(ready.run(), expected)
        except Disagreement as error:
            missing[contestant.name] = f"{DIFFERS}: {error}"
        except Exception as error:  # A rival may lack a dtype, or run out of memory.
            if contestant.role is Role.OURS:
                raise
            missing[contestant.name] = peers.describe_failure(error)
        else:
            field.append(ready)
    del expected
    if workload.timed:
        _time_in_turn(field, rounds, progress)
        if jax.default_backend() == "cpu" and workload.input_bytes >= _LEAST_INPUT_FOR_PEAK:
            for ready in field:
                if ready.contestant.role is not Role.FLOOR:
                    ready.measurement.peak = heap.peak_bytes(ready.run)
    return [ready.measurement for ready in field], missing


def _prepare(contestant: Contestant, timed: bool) -> _Ready:
    arguments, measurement = contestant.arguments, Measurement(contestant.name, contestant.role)

    def bind(function: Callable[..., Any]) -> Callable[[], Any]:
        """The measurement keeps the figures of the last function that is bound."""
        start = time.perf_counter()
        if contestant.jit:
            compiled = jax.jit(function).lower(*arguments).compile()
            measurement.compile = time.perf_counter() - start
            if contestant.saved_bytes and (analysis := compiled.memory_analysis()):
                measurement.temporary = analysis.temp_size_in_bytes
            function = compiled
        if timed:
            _wait(function(*arguments))
        if contestant.role is Role.COMPILED:  # It compiles in its first call.
            measurement.compile = time.perf_counter() - start
        return functools.partial(function, *arguments)

    forward = bind(contestant.forward)
    step = bind(contestant.step) if contestant.step else None
    if contestant.saved_bytes:
        measurement.saved = contestant.saved_bytes(*arguments)
    return _Ready(contestant, measurement, forward, step)


def _time_in_turn(field: list[_Ready], rounds: int, progress: Callable[[str], None]) -> None:
    """So that a slow spell of the machine falls on all alike."""
    for number in range(1, rounds + 1):
        progress(f"round {number} of {rounds}")
        for ready in field:
            forward_factor, step_factor = ready.contestant.time_factors
            ready.measurement.forward.append(_time(ready.forward) * forward_factor)
            if ready.step:
                ready.measurement.step.append(_time(ready.step) * step_factor)


def _time(run: Callable[[], Any]) -> float:
    """The median of as many runs as fit in a round, and at least one."""
    # Waiting for a GPU takes as long as a short kernel, so calls queue up between waits.
    queued = 1 if jax.default_backend() == "cpu" else 20
    times: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(queued):
            result = run()
        _wait(result)
        times.append(time.perf_counter() - start)
        del result  # So that the next run reuses its memory.
    return statistics.median(times) / queued


def _wait(result: Any) -> Any:
    peers.synchronize()
    return jax.block_until_ready(result)
