"""Checks that a workload's contestants agree, and times them in turn."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import jax

from benchmarks.harness import device_clock, heap, peers, turns
from benchmarks.harness.results import RIVALS, Measurement
from benchmarks.harness.workload import Contestant, Disagreement, Missing, Role, Workload

DIFFERS = "it differs from jax_ops"  # How the reason starts for one that computes something else.
_ROUND_SECONDS = 0.1
_MOST_QUEUED = 20
_SLOW_SECONDS, _FAR_BEHIND = 0.5, 2
_BY_THE_HOST = " (host's clock)"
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
    field, missing = _enter(workload, roles, progress)
    on_cpu = jax.default_backend() == "cpu"
    if workload.timed:
        with turns.take(alone=True):
            (_time_in_turn if on_cpu else _time_on_the_device)(field, rounds, progress)
        if on_cpu and workload.input_bytes >= _LEAST_INPUT_FOR_PEAK and heap.sees_every_peak():
            for ready in field:
                if ready.contestant.role is not Role.FLOOR:
                    ready.measurement.peak = heap.peak_bytes(ready.run)
    return [ready.measurement for ready in field], missing


def _enter(
    workload: Workload, roles: Collection[Role], progress: Callable[[str], None]
) -> tuple[list[_Ready], dict[str, str]]:
    """Compiles the contestants, and keeps those that give our result."""
    entrants: list[Contestant | Missing] = list(workload.contestants)
    if workload.timed and (Role.PEER in roles or Role.COMPILED in roles):
        with turns.take(alone=False):
            entrants += workload.peers()
    missing = {each.name: each.reason for each in entrants if isinstance(each, Missing)}
    chosen = [c for c in entrants if isinstance(c, Contestant) and c.role in {Role.OURS, *roles}]
    field: list[_Ready] = []
    expected = None
    for contestant in sorted(chosen, key=lambda each: list(Role).index(each.role)):
        progress(f"preparing {contestant.name}")
        try:
            with turns.take(alone=False):  # Compilers try kernels out on the device.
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
    return field, missing


def _prepare(contestant: Contestant, timed: bool) -> _Ready:
    arguments, measurement = contestant.arguments, Measurement(contestant.name, contestant.role)
    counts_temporaries = contestant.saved_bytes or contestant.is_whole_model

    def bind(function: Callable[..., Any]) -> Callable[[], Any]:
        """The measurement keeps the figures of the last function that is bound."""
        start = time.perf_counter()
        if contestant.jit:
            compiled = jax.jit(function).lower(*arguments).compile()
            measurement.compile = time.perf_counter() - start
            if counts_temporaries and (analysis := compiled.memory_analysis()):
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
            if number > 1 and _is_out_of_the_race(ready.measurement, field):
                continue
            time.sleep(_ROUND_SECONDS / 5)  # torch's idle threads spin for a while.
            forward_factor, step_factor = ready.contestant.time_factors
            ready.measurement.forward.append(_time(ready.forward) * forward_factor)
            if ready.step:
                ready.measurement.step.append(_time(ready.step) * step_factor)


def _is_out_of_the_race(own: Measurement, field: list[_Ready]) -> bool:
    """A slow rival that is far behind another would take most of the run, and decide nothing."""
    if own.role not in RIVALS:
        return False
    best = min(ready.measurement.median for ready in field if ready.measurement.role in RIVALS)
    return min(own.times) > max(_SLOW_SECONDS, _FAR_BEHIND * best)


def _time(run: Callable[[], Any]) -> float:
    """The median of as many runs as fit in a round, and at least one."""
    times: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while not times or time.perf_counter() < deadline:
        times.append(_time_queued(run, 1))
    return statistics.median(times)


def _time_queued(run: Callable[[], Any], count: int) -> float:
    """The host's time for each of several runs, with one wait at their end."""
    start = time.perf_counter()
    for _ in range(count):
        result = run()
    _wait(result)
    return (time.perf_counter() - start) / count


def _time_on_the_device(field: list[_Ready], rounds: int, progress: Callable[[str], None]) -> None:
    """A contestant whose work the profiler does not see keeps the host's times, and says so."""
    progress("timing")
    timed = [
        (ready.measurement, times, run, factor)
        for ready in field
        for times, run, factor in zip(
            (ready.measurement.forward, ready.measurement.step),
            (ready.forward, ready.step),
            ready.contestant.time_factors,
            strict=True,
        )
        if run
    ]
    # Runs queue up, so that the card stays busy and keeps its clock rate.
    fitting = (int(_ROUND_SECONDS / _time_queued(run, 1)) for _, _, run, _ in timed)
    counts = [min(max(count, 1), _MOST_QUEUED) for count in fitting]
    calls = [
        functools.partial(_time_queued, run, count)
        for (_, _, run, _), count in zip(timed, counts, strict=True)
    ]
    busy = device_clock.busy_seconds(calls * rounds)
    for index, (measurement, times, _, factor) in enumerate(timed):
        seconds = [total / counts[index] for total in busy[index :: len(timed)]]
        if not all(seconds):
            seconds = [calls[index]() for _ in range(rounds)]
            measurement.name = measurement.name.removesuffix(_BY_THE_HOST) + _BY_THE_HOST
        times += [each * factor for each in seconds]


def _wait(result: Any) -> Any:
    peers.synchronize()
    return jax.block_until_ready(result)
